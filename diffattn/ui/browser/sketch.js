// A canvas for regions and masks. Its value is a setting's JSON, as images/regions.py stores it:
// a "region" is a list of boxes, masks and moving ones, "regions" a table of those by phrase, and
// a "mask" one PNG as text.
const SKETCH_SIDE = 512; // pixels of the longer side
const SKETCH_COLOURS = ["#f472b6", "#22d3ee", "#fb923c", "#a3e635", "#c084fc", "#facc15"];
const SKETCH_HTML = `<style>
  :host { display: grid; gap: 6px; font-size: var(--text-md); color: var(--body-text-color); }
  [hidden] { display: none !important; }
  .row { display: flex; flex-wrap: wrap; align-items: center; gap: 4px; }
  button, input[type=text], textarea {
    box-sizing: border-box; padding: 4px 8px; font: inherit; color: inherit;
    border: 1px solid var(--border-color-primary); border-radius: var(--radius-md);
    background: var(--background-fill-primary);
  }
  button { cursor: pointer; font-size: var(--text-sm); }
  #tools [aria-pressed=true] { background: var(--color-accent); color: white; }
  #phrases { display: grid; gap: 4px; }
  #phrases input[type=text] { flex: 1; width: 0; border-left-width: 8px; }
  input[type=range] { flex: 1; width: 40px; accent-color: var(--color-accent); }
  canvas {
    justify-self: center; max-width: 100%; max-height: 320px; background: #1e293b;
    border-radius: var(--radius-md); cursor: crosshair; touch-action: none;
  }
  summary { cursor: pointer; color: var(--block-info-text-color); font-size: var(--text-sm); }
  textarea { width: 100%; font-family: var(--font-mono); font-size: var(--text-sm); }
</style>
<div id="phrases"></div>
<div class="row"><button id="add">Another phrase</button></div>
<div class="row" id="tools">
  <button value="box">Box</button>
  <button value="move" title="In a video: draw where the latest box is at the end">Move to</button>
  <button value="brush">Brush</button>
  <button value="erase" title="Rubs out what was painted">Eraser</button>
  <input type="range" min="4" max="160" value="64" aria-label="Width of the brush">
  <button id="undo">Undo</button><button id="clear">Clear</button>
</div>
<canvas></canvas>
<details><summary>As JSON</summary><textarea aria-label="As JSON" rows="3"></textarea></details>`;

const isBox = part => Array.isArray(part) && typeof part[0] === "number";
const isMask = part => typeof part === "string" && part.startsWith("data:image/png;base64,");
const partsOf = region =>
  !region ? [] : Array.isArray(region) && !isBox(region) ? region : [region];
const newCanvas = ({ width, height }) =>
  Object.assign(document.createElement("canvas"), { width, height });

customElements.define(
  "diffattn-sketch",
  class extends HTMLElement {
    layers = []; // each {phrase, parts}
    history = [];
    masks = new Map(); // by their text, as canvases that are white on nothing

    connect(shape, onChange) {
      [this.shape, this.onChange] = [shape, onChange];
      this.attachShadow({ mode: "open" }).innerHTML = SKETCH_HTML;
      const find = (this.find = selector => this.shadowRoot.querySelector(selector));
      this.canvas = find("canvas");
      find("#phrases").hidden = find("#add").parentNode.hidden = shape !== "regions";
      find("[value=move]").hidden = find("details").hidden = shape === "mask";
      for (const button of this.shadowRoot.querySelectorAll("#tools [value]:not(input)")) {
        button.onclick = () => this.choose(button.value);
      }
      find("#add").onclick = () => {
        this.layers.push((this.layer = { phrase: "", parts: [] }));
        this.listPhrases();
        find("#phrases > :last-child [type=text]").focus();
      };
      find("#clear").onclick = () => this.change([]);
      find("#undo").onclick = () => {
        const [layer, parts] = this.history.pop() ?? [this.layer, this.layer.parts];
        layer.parts = parts;
        this.commit();
      };
      find("textarea").oninput = ({ target }) => {
        this.load(target.value);
        onChange(target.value);
      };
      this.canvas.onpointerdown = event => this.drag(event);
      this.choose(shape === "mask" ? "brush" : "box");
    }

    connectedCallback() {
      this.timer = setInterval(() => this.fit(), 250);
    }

    disconnectedCallback() {
      clearInterval(this.timer);
    }

    // Broken JSON is the value too, with nothing drawn, so that an earlier drawing never runs.
    load(text) {
      const field = this.find("textarea");
      if (field.value !== text) field.value = text;
      try {
        this.show((this.value = text));
      } catch {
        this.show("");
        this.find("details").open = true;
      }
    }

    addMask(text) {
      this.change([...this.layer.parts.filter(part => !isMask(part)), text]);
    }

    choose(tool) {
      this.tool = tool;
      for (const button of this.shadowRoot.querySelectorAll("#tools button[value]")) {
        button.ariaPressed = button.value === tool;
      }
    }

    show(text) {
      const value = JSON.parse(text || "null");
      const entries = this.shape === "regions" ? Object.entries(value ?? {}) : [["", value]];
      this.layers = entries.map(([phrase, region]) => ({ phrase, parts: partsOf(region) }));
      if (!this.layers.length) this.layers.push({ phrase: "", parts: [] });
      [this.layer, this.history] = [this.layers[0], []];
      this.listPhrases();
      this.fit();
      this.paint();
    }

    change(parts) {
      this.history.push([this.layer, this.layer.parts]);
      this.layer.parts = parts;
      this.commit();
    }

    commit() {
      const stored = parts => (parts.length > 1 ? parts : (parts[0] ?? null));
      const table = Object.create(null);
      for (const { phrase, parts } of this.layers.filter(
        each => each.phrase || each.parts.length,
      )) {
        table[phrase] = stored([...partsOf(table[phrase]), ...parts]);
      }
      const value = this.shape === "regions" ? table : table[""];
      this.value = Object.keys(table).length ? JSON.stringify(value) : "";
      this.onChange((this.find("textarea").value = this.value));
      this.paint();
    }

    colour(layer) {
      return SKETCH_COLOURS[this.layers.indexOf(layer) % SKETCH_COLOURS.length];
    }

    listPhrases() {
      const rows = this.layers.map(layer => {
        const row = Object.assign(document.createElement("div"), { className: "row" });
        row.innerHTML = `<input type="radio" name="layer" aria-label="Draw this one">
        <input type="text" aria-label="Phrase" placeholder="What is there, as: red circle">
        <button aria-label="Drop the phrase">×</button>`;
        const [radio, text, drop] = row.children;
        [radio.checked, text.value] = [layer === this.layer, layer.phrase];
        text.style.borderLeftColor = this.colour(layer);
        radio.onchange = text.onfocus = () => ([this.layer, radio.checked] = [layer, true]);
        text.oninput = () => {
          layer.phrase = text.value.trim();
          this.commit();
        };
        drop.onclick = () => {
          this.layers = this.layers.filter(each => each !== layer);
          this.commit();
          this.show(this.value);
        };
        return row;
      });
      this.find("#phrases").replaceChildren(...rows);
    }

    // It lies over the picture that it is for, or else over the latest result.
    fit() {
      const own = this.shape === "mask" && this.closest(".card")?.querySelector(".pictures img");
      const given = own || document.querySelector('[data-at="image"] img');
      const result = document.querySelector("#result-processed:not(.strip) img");
      const backdrop = [given, result].find(each => each?.complete && each.naturalWidth);
      const typed = document
        .querySelector('[data-at="size"] input')
        ?.value.match(/([1-9]\d*)\D+([1-9]\d*)/);
      const natural = backdrop ? [backdrop.naturalWidth, backdrop.naturalHeight] : [1, 1];
      const size = typed && !given ? typed.slice(1) : natural;
      const [width, height] = size.map(side => Math.ceil((SKETCH_SIDE * side) / Math.max(...size)));
      const state = [backdrop?.currentSrc, width, height].join();
      if (state === this.state) return;
      [this.state, this.backdrop] = [state, backdrop];
      Object.assign(this.canvas, { width, height });
      this.paint();
    }

    drag(down) {
      const at = event => {
        const { left, top, width, height } = this.canvas.getBoundingClientRect();
        const point = [(event.clientX - left) / width, (event.clientY - top) / height];
        return point.map(each => +Math.min(1, Math.max(0, each)).toFixed(3));
      };
      const points = [at(down)];
      const layer = this.layer;
      const before = layer.parts;
      const drawn = () => (["box", "move"].includes(this.tool) ? this.boxed : this.brushed);
      this.canvas.setPointerCapture(down.pointerId);
      this.canvas.onpointermove = event => {
        points.push(at(event));
        this.paint(drawn().call(this, before, points));
      };
      this.canvas.onlostpointercapture = () => {
        this.canvas.onpointermove = null;
        this.change(
          drawn()
            .call(this, before, points)
            .flatMap(part => this.asStored(part)),
        );
      };
    }

    boxed(parts, points) {
      const [[x0, y0], [x1, y1]] = [points[0], points.at(-1)];
      const box = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
      if (Math.min(box[2] - box[0], box[3] - box[1]) < 0.01) return parts;
      if (this.shape === "mask") {
        return this.repainted(parts, pen => pen.fillRect(...this.rectangle(box)));
      }
      const last = parts.findLast(part => !isMask(part));
      if (this.tool === "box" || !last) return [...parts, box];
      const start = isBox(last) ? last : this.keyframes(last)[0];
      return [...parts.filter(part => part !== last), { 0: start, 1: box }];
    }

    brushed(parts, points) {
      return this.repainted(parts, pen => {
        pen.globalCompositeOperation = this.tool === "erase" ? "destination-out" : "source-over";
        pen.lineWidth = this.find("[type=range]").value;
        pen.lineCap = pen.lineJoin = "round";
        const { width, height } = this.canvas;
        for (const [x, y] of points) pen.lineTo(x * width, y * height);
        pen.lineTo(points.at(-1)[0] * width + 0.1, points.at(-1)[1] * height); // a click is a dot
        pen.stroke();
      });
    }

    // The parts with all their masks as one canvas, on which `draw` has drawn.
    repainted(parts, draw) {
      const pen = newCanvas(this.canvas).getContext("2d");
      for (const part of parts.filter(isMask)) this.stretch(pen, this.mask(part));
      pen.fillStyle = pen.strokeStyle = "white";
      draw(pen);
      return [...parts.filter(part => !isMask(part)), pen.canvas];
    }

    // A list of the part alone, or an empty one for a mask that was rubbed out.
    asStored(part) {
      if (!(part instanceof HTMLCanvasElement)) return [part];
      const { data } = part.getContext("2d").getImageData(0, 0, part.width, part.height);
      if (!data.some((value, n) => n % 4 === 3 && value > 127)) return [];
      const pen = newCanvas(part).getContext("2d");
      pen.fillRect(0, 0, part.width, part.height);
      pen.drawImage(part, 0, 0);
      const text = pen.canvas.toDataURL();
      this.masks.set(text, part);
      return [text];
    }

    mask(text) {
      if (this.masks.has(text)) return this.masks.get(text);
      const [canvas, image] = [newCanvas({ width: 1, height: 1 }), new Image()];
      image.onload = () => {
        const { width, height } = image;
        const pen = Object.assign(canvas, { width, height }).getContext("2d");
        pen.drawImage(image, 0, 0);
        const pixels = pen.getImageData(0, 0, width, height);
        for (let n = 0; n < pixels.data.length; n += 4) pixels.data[n + 3] = pixels.data[n];
        pen.putImageData(pixels, 0, 0);
        this.paint();
      };
      image.src = text;
      this.masks.set(text, canvas);
      return canvas;
    }

    keyframes(moving) {
      return Object.keys(moving)
        .sort((a, b) => a - b)
        .map(time => moving[time]);
    }

    rectangle([x0, y0, x1, y1]) {
      const { width, height } = this.canvas;
      return [x0 * width, y0 * height, (x1 - x0) * width, (y1 - y0) * height];
    }

    stretch(pen, source) {
      pen.drawImage(source, 0, 0, this.canvas.width, this.canvas.height);
    }

    // `pending` stands in for the chosen layer's parts during a drag.
    paint(pending) {
      const pen = this.canvas.getContext("2d");
      pen.reset();
      pen.imageSmoothingEnabled = this.backdrop?.naturalWidth > SKETCH_SIDE;
      if (this.backdrop) this.stretch(pen, this.backdrop);
      for (const layer of this.layers) {
        const area = newCanvas(this.canvas).getContext("2d");
        pen.strokeStyle = pen.fillStyle = area.fillStyle = this.colour(layer);
        [pen.lineWidth, pen.font] = [3, "bold 22px sans-serif"];
        for (const part of (layer === this.layer && pending) || layer.parts) {
          const moves = part?.constructor === Object;
          (moves ? this.keyframes(part) : [part]).forEach((shape, n) => {
            if (!isBox(shape)) {
              const source = isMask(shape) ? this.mask(shape) : shape;
              return source instanceof HTMLCanvasElement && this.stretch(area, source);
            }
            const [x, y, width, height] = this.rectangle(shape);
            if (!n) area.fillRect(x, y, width, height);
            pen.setLineDash(n ? [10, 8] : []);
            pen.strokeRect(x, y, width, height);
            pen.fillText(n ? "later" : layer.phrase, x + 8, y + 26);
          });
        }
        area.globalCompositeOperation = "source-in";
        area.fillRect(...this.rectangle([0, 0, 1, 1]));
        pen.globalAlpha = 0.45;
        pen.drawImage(area.canvas, 0, 0);
        pen.globalAlpha = 1;
      }
    }
  },
);
