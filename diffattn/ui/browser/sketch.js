// A canvas for regions and masks. Its value is a setting's JSON, as images/regions.py stores it:
// a "region" is a list of boxes, masks and moving ones, "regions" a table of those by phrase, and
// a "mask" one PNG as text.
/* global once */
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
  #misfit { color: var(--error-text-color); }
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
<div class="row" id="misfit" role="status" hidden>This mask has another shape than the picture.
  <button>Use it as shown</button></div>
<details><summary>As JSON</summary><textarea aria-label="As JSON" rows="3"></textarea></details>`;

const isBox = part => Array.isArray(part) && typeof part[0] === "number";
const isMask = part => typeof part === "string" && part.startsWith("data:image/png;base64,");
const partsOf = region =>
  !region ? [] : Array.isArray(region) && !isBox(region) ? region : [region];
const sizeOf = x => [x.naturalWidth ?? x.width, x.naturalHeight ?? x.height];
// As in images/pictures.py.
const hasShape = ([x, y], [width, height]) =>
  Math.abs(x * height - y * width) <= 0.02 * x * height + Math.max(width, height) / 2;
const isDistorted = ([x, y], [width, height]) =>
  Math.abs(Math.log((x * height) / (y * width))) > 0.1;
const newCanvas = ({ width, height }) =>
  Object.assign(document.createElement("canvas"), { width, height });

customElements.define(
  "diffattn-sketch",
  class extends HTMLElement {
    layers = []; // each {phrase, parts}
    history = []; // a function that takes back each change
    masks = new Map(); // by their text, as canvases that are white on nothing

    connect(shape, onChange, output) {
      Object.assign(this, { shape, onChange, output });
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
        this.history.pop()?.();
        this.commit();
      };
      find("#misfit button").onclick = () => this.draw(() => {});
      find("textarea").oninput = ({ target }) => {
        this.load(target.value);
        onChange(target.value, true);
      };
      this.canvas.onpointerdown = event => {
        const isMenu = event.button !== 0 || event.ctrlKey;
        const isLoading = this.layer.parts.some(part => isMask(part) && !this.mask(part).width);
        if (event.isPrimary && !isMenu && !isLoading) this.drag(event);
      };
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
      const [layer, before] = [this.layer, this.layer.parts];
      this.history.push(() => (layer.parts = before));
      layer.parts = parts;
      this.commit();
    }

    dropPhrase(layer) {
      const before = this.layers;
      this.history.push(() => {
        const added = this.layers.filter(x => !before.includes(x) && (x.phrase || x.parts.length));
        [this.layers, this.layer] = [[...before, ...added], layer];
        this.listPhrases();
      });
      this.layers = before.filter(each => each !== layer);
      if (!this.layers.length) this.layers.push({ phrase: "", parts: [] });
      if (this.layer === layer) this.layer = this.layers[0];
      this.listPhrases();
      this.commit();
      this.find("#undo").focus();
    }

    commit(isTyped = false) {
      const stored = parts => (parts.length > 1 ? parts : (parts[0] ?? null));
      const table = Object.create(null);
      for (const { phrase, parts } of this.layers.filter(
        each => each.phrase || each.parts.length,
      )) {
        table[phrase] = stored([...partsOf(table[phrase]), ...parts]);
      }
      const value = this.shape === "regions" ? table : table[""];
      this.value = Object.keys(table).length ? JSON.stringify(value) : "";
      this.onChange((this.find("textarea").value = this.value), isTyped);
      for (const text of this.masks.keys()) if (!this.value.includes(text)) this.masks.delete(text);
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
        <button title="Remove the phrase and its drawing">Remove phrase</button>`;
        const [radio, text, drop] = row.children;
        [radio.checked, text.value] = [layer === this.layer, layer.phrase];
        text.style.borderLeftColor = this.colour(layer);
        radio.onchange = text.onfocus = () => ([this.layer, radio.checked] = [layer, true]);
        text.oninput = () => {
          layer.phrase = text.value.trim();
          this.commit(true);
        };
        drop.onclick = once(() => this.dropPhrase(layer));
        return row;
      });
      this.find("#phrases").replaceChildren(...rows);
    }

    // A mask lies over all of its picture. A region lies over the output, to which that is cropped.
    fit() {
      const loaded = x => (x?.complete && x.naturalWidth ? x : undefined);
      const find = selector => loaded(document.querySelector(selector));
      const isRegion = this.shape !== "mask";
      const own = !isRegion && loaded(this.closest(".card")?.querySelector(".pictures img"));
      const given =
        own || find("[data-at=image] img") || (isRegion && find("[data-at=control] img"));
      const backdrop = given || find("#result-processed:not(.strip) img");
      const { size, fit, hasMask, model } = this.output();
      const natural = backdrop ? sizeOf(backdrop) : [1, 1];
      // A video keeps its model's shape, and a picture that of the one that it starts from.
      const output = size ?? (given && !model?.frames ? natural : (model?.size ?? natural));
      const crops = !own && fit === "crop" && (!hasMask || isDistorted(natural, output));
      const shape = given && !isRegion ? natural : output;
      const [width, height] = shape.map(x => Math.ceil((SKETCH_SIDE * x) / Math.max(...shape)));
      const state = [backdrop?.currentSrc, width, height, crops, output].join();
      if (state === this.state) return;
      Object.assign(this, { state, backdrop, given, cropsTo: crops && output });
      Object.assign(this.canvas, { width, height });
      this.paint();
    }

    // The rectangle of this shape that lies inside the canvas (Math.min) or covers it (Math.max).
    centred([x, y], choose) {
      const { width, height } = this.canvas;
      const scale = choose(width / x, height / y);
      return [(width - scale * x) / 2, (height - scale * y) / 2, scale * x, scale * y];
    }

    isMisfit(mask) {
      const isBound = this.shape === "mask" && this.given && mask.width;
      return Boolean(isBound) && !hasShape(sizeOf(mask), sizeOf(this.given));
    }

    // Where a mask or the backdrop lies in a run. One that a run would refuse keeps its shape.
    placeOf(source) {
      const size = sizeOf(source);
      if (source !== this.backdrop && this.isMisfit(source)) return this.centred(size, Math.min);
      const isOfPicture =
        source === this.backdrop || (this.given && hasShape(size, sizeOf(this.given)));
      const isCropped = this.cropsTo && isOfPicture && !hasShape(size, sizeOf(this.canvas));
      return isCropped ? this.centred(size, Math.max) : this.rectangle([0, 0, 1, 1]);
    }

    drag(down) {
      const at = event => {
        const { left, top, width, height } = this.canvas.getBoundingClientRect();
        const point = [(event.clientX - left) / width, (event.clientY - top) / height];
        return point.map(each => +Math.min(1, Math.max(0, each)).toFixed(3));
      };
      const points = [at(down)];
      const draws = this.shape === "mask" || !["box", "move"].includes(this.tool);
      const stroke = pen => this.stroke(pen, points);
      this.canvas.setPointerCapture(down.pointerId);
      this.canvas.onpointermove = event => {
        points.push(at(event));
        this.paint(draws ? this.repainted(stroke, this.canvas) : this.boxed(points));
      };
      this.canvas.onlostpointercapture = () => {
        this.canvas.onpointermove = null;
        if (draws) this.draw(stroke);
        else this.change(this.boxed(points));
      };
    }

    // The box between a drag's ends, or undefined for a click.
    boxOf(points) {
      const [[x0, y0], [x1, y1]] = [points[0], points.at(-1)];
      const box = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
      return Math.min(box[2] - box[0], box[3] - box[1]) < 0.01 ? undefined : box;
    }

    boxed(points) {
      const [{ parts }, box] = [this.layer, this.boxOf(points)];
      if (!box) return parts;
      const last = parts.findLast(part => !isMask(part));
      if (this.tool === "box" || !last) return [...parts, box];
      const start = isBox(last) ? last : this.keyframes(last)[0];
      return [...parts.filter(part => part !== last), { 0: start, 1: box }];
    }

    stroke(pen, points) {
      if (this.tool === "box")
        return pen.fillRect(...this.rectangle(this.boxOf(points) ?? [0, 0, 0, 0]));
      pen.globalCompositeOperation = this.tool === "erase" ? "destination-out" : "source-over";
      pen.lineWidth = this.find("[type=range]").value;
      pen.lineCap = pen.lineJoin = "round";
      const { width, height } = this.canvas;
      for (const [x, y] of points) pen.lineTo(x * width, y * height);
      pen.lineTo(points.at(-1)[0] * width + 0.1, points.at(-1)[1] * height); // a click is a dot
      pen.stroke();
    }

    // Draw on the chosen layer's masks, at the resolution of the finest one.
    draw(stroke) {
      const sizes = this.layer.parts.filter(isMask).map(text => {
        const [mask, { width, height }] = [this.mask(text), this.canvas];
        const [, , x, y] = this.placeOf(mask);
        return {
          width: Math.round((mask.width * width) / x),
          height: Math.round((mask.height * height) / y),
        };
      });
      const finest = sizes.reduce((a, b) => (b.width > a.width ? b : a), this.canvas);
      this.change(this.repainted(stroke, finest).flatMap(part => this.asStored(part)));
    }

    // The chosen layer's parts, with all their masks as one canvas on which `stroke` has drawn.
    repainted(stroke, size) {
      const [{ parts }, pen] = [this.layer, newCanvas(size).getContext("2d")];
      pen.scale(size.width / this.canvas.width, size.height / this.canvas.height);
      pen.imageSmoothingEnabled = false;
      for (const part of parts.filter(isMask)) this.lay(pen, this.mask(part));
      pen.fillStyle = pen.strokeStyle = "white";
      stroke(pen);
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

    // It has no width until it is decoded.
    mask(text) {
      if (this.masks.has(text)) return this.masks.get(text);
      const [canvas, image] = [newCanvas({ width: 0, height: 0 }), new Image()];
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

    lay(pen, source) {
      if (sizeOf(source)[0]) pen.drawImage(source, ...this.placeOf(source));
    }

    // `pending` stands in for the chosen layer's parts during a drag.
    paint(pending) {
      const pen = this.canvas.getContext("2d");
      pen.reset();
      pen.imageSmoothingEnabled = this.backdrop?.naturalWidth > SKETCH_SIDE;
      if (this.backdrop) this.lay(pen, this.backdrop);
      for (const layer of this.layers) {
        const area = newCanvas(this.canvas).getContext("2d");
        pen.strokeStyle = pen.fillStyle = area.fillStyle = this.colour(layer);
        [pen.lineWidth, pen.font] = [3, "bold 22px sans-serif"];
        for (const part of (layer === this.layer && pending) || layer.parts) {
          const moves = part?.constructor === Object;
          (moves ? this.keyframes(part) : [part]).forEach((shape, n) => {
            if (!isBox(shape)) {
              const source = isMask(shape) ? this.mask(shape) : shape;
              return source instanceof HTMLCanvasElement && this.lay(area, source);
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
      if (this.cropsTo && !hasShape(sizeOf(this.canvas), this.cropsTo)) {
        // Darken what the crop cuts off.
        pen.rect(...this.rectangle([0, 0, 1, 1]));
        pen.rect(...this.centred(this.cropsTo, Math.min));
        pen.fillStyle = "#000b";
        pen.fill("evenodd");
      }
      const masks = this.layer.parts.filter(isMask).map(text => this.mask(text));
      this.find("#misfit").hidden = !masks.some(each => this.isMisfit(each));
    }
  },
);
