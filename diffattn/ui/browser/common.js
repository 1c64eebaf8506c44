// What the other scripts share. Text reaches the page only as text nodes, never as HTML.
/* exported make, button, once, hint, sleep, isSame, newId, urlOf, fileLink, filePicker, takeDrops,
   Server, memory, tabId */

// An element. Names with a hyphen are attributes, and the others are properties.
function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const button = (label, onclick, more = {}) =>
  make("button", { type: "button", onclick, ...more }, label);
// For a button that moves things about: a double click's second half would hit another button.
const once = action => event => event.detail < 2 && action();
const hint = text => make("p", { className: "hint" }, text);
const sleep = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(4))].map(n => n.toString(36)).join("");
const nameOf = path => path.split(/[/\\]/).at(-1);
const urlOf = path => `${window.gradio_config.root}/gradio_api/file=${encodeURIComponent(path)}`;
const fileLink = (path, label = nameOf(path)) =>
  make("a", { href: urlOf(path), download: nameOf(path) }, label);

// A button that opens the file dialog.
function filePicker(label, onFiles, multiple = false) {
  const input = make("input", { type: "file", hidden: true, multiple });
  input.onchange = () => {
    onFiles([...input.files]);
    input.value = ""; // so that the same file can be chosen again
  };
  return make(
    "span",
    {},
    button(label, () => input.click()),
    input,
  );
}

function takeDrops(element, onFiles) {
  element.ondragover = event =>
    event.dataTransfer.types.includes("Files") && event.preventDefault();
  element.ondrop = event => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    event.stopPropagation();
    onFiles([...event.dataTransfer.files]);
  };
}

// An answer may move things about. Under a finger or a pressed button, that would lose the click.
let handsOff = Promise.resolve();
addEventListener(
  "pointerdown",
  () => {
    handsOff = new Promise(resolve => {
      for (const end of ["pointerup", "pointercancel", "pointermove", "keydown", "change"]) {
        const waiting = event => {
          if (event.buttons) return; // a drag goes on
          removeEventListener(end, waiting, true);
          setTimeout(resolve, 50);
        };
        addEventListener(end, waiting, true);
      }
    });
  },
  true,
);

// The server. A request is repeated until it is answered, so losing the network loses nothing.
class Server {
  constructor(gradio, upload, onReach) {
    Object.assign(this, { gradio, send: upload, onReach });
  }

  async ask(ask, request, isWanted = () => true) {
    while (isWanted()) {
      const answer = await this.gradio.answer({ ask, ...request });
      await handsOff;
      this.onReach(Boolean(answer));
      if (answer) return isWanted() ? answer : null;
      await sleep(1000);
    }
    return null;
  }

  async upload(file) {
    try {
      return (await this.send(file)).path;
    } catch {
      const limit = window.gradio_config.max_file_size;
      const why = file.size > limit ? `It is over ${limit / 2 ** 20} MB.` : "Try again.";
      throw new Error(`${file.name} could not be uploaded. ${why}`);
    }
  }
}

// A tab has its own state, and a new tab starts from the last one's composition.
const memory = {
  read(name, places = ["sessionStorage"]) {
    try {
      return JSON.parse(places.map(x => window[x].getItem(`diffattn ${name}`)).find(Boolean));
    } catch {
      return null;
    }
  },
  write(name, value, places = ["sessionStorage"]) {
    try {
      for (const x of places) window[x].setItem(`diffattn ${name}`, JSON.stringify(value));
      return true;
    } catch {
      return false; // it is full, or forbidden
    }
  },
};

// The server knows a tab by this id. It is stored only while the page is away, so that a reload
// keeps it and a duplicated tab, which copies the storage, gets its own.
const tabId = memory.read("tab") ?? newId();
memory.write("tab", null);
addEventListener("pagehide", () => memory.write("tab", tabId));
addEventListener("pageshow", () => memory.write("tab", null));
