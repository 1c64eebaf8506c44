// The page: it keeps the composition, has it checked as it changes, and follows its run.
/* global make, button, hint, sleep, isSame, newId, filePicker, takeDrops, Server, memory, tabId,
   Composer, Results */
const EVERYWHERE = ["sessionStorage", "localStorage"];
const MOST_UNDONE = 200;
const PAUSE = 200; // milliseconds: after a keystroke, and between questions about a run

class Page {
  past = []; // compositions, for Undo
  future = []; // and for Redo
  messages = {}; // by where they came from, since each source replaces only its own
  revision = 0; // of the composition
  checking = new Set();
  uploads = new Set(); // those under way, for which Generate waits

  constructor(root, plan, gradio, upload) {
    this.server = new Server(gradio, upload, isReached => (this.offline.hidden = isReached));
    this.composer = new Composer(plan, this);
    this.results = new Results(this);
    root.append(this.top(plan), this.bar());
    root.append(make("main", {}, this.composer.element, this.results.element));
    takeDrops(root, files => this.open(files));
    root.addEventListener("focusout", () => (this.typingAt = null));
    this.say("Write a prompt and press Generate, or pick an example.");
    try {
      this.load(memory.read("composition", EVERYWHERE) ?? plan.first);
    } catch {
      this.load(plan.first); // what was stored is damaged
    }
    this.resume(memory.read("jobs") ?? {});
  }

  top(plan) {
    const examples = Object.entries(plan.examples).map(([name, composition]) =>
      button(name, () => [this.load(composition), this.generate()]),
    );
    return make(
      "header",
      { id: "top", className: "row" },
      make("h1", {}, "diffattn"),
      make("div", { id: "examples", className: "row" }, hint("Examples"), examples),
      make(
        "div",
        { id: "open", className: "row" },
        filePicker("Open a recipe or picture", files => this.open(files), true),
        button("Start again", () => this.load(plan.first)),
      ),
    );
  }

  // It stays in view. A mistake has a line of its own, which no progress overwrites.
  bar() {
    this.status = make("p", { id: "status", role: "status" });
    this.alert = make("div", { id: "alert", role: "alert" });
    this.progress = make("progress", { hidden: true, ariaLabel: "Progress" });
    this.offline = make("div", { id: "offline", className: "note", hidden: true });
    this.offline.append(
      "The server does not answer. The page keeps trying, and a reload loses nothing.",
    );
    const see = () => this.results.element.scrollIntoView();
    this.jump = button("Result", see, { id: "jump", hidden: true });
    this.undo = button("Undo", () => this.travel(this.past, this.future));
    this.redo = button("Redo", () => this.travel(this.future, this.past));
    const history = make("div", { id: "history", className: "row" }, this.undo, this.redo);
    return make(
      "div",
      { id: "bar" },
      button("Generate", () => this.generate(), { className: "primary" }),
      button("Cancel", () => this.cancel()),
      [this.jump, this.status, history, this.progress, this.alert, this.offline],
    );
  }

  say(text, share) {
    this.status.textContent = text;
    this.progress.hidden = share === undefined;
    this.progress.value = share ?? 0;
  }

  get composition() {
    return structuredClone(this.composer.state);
  }

  load(composition) {
    this.composer.load(composition);
    this.messages = {};
    this.changed();
  }

  // Each action is one step of the history, and so is what is typed in one field without a break.
  record(typingAt) {
    const [before, now] = [this.recorded, (this.recorded = this.composition)];
    if (before && !isSame(before, now)) {
      const goesOn = this.isActing || (typingAt && typingAt === this.typingAt);
      if (!goesOn) this.past = [...this.past, before].slice(-MOST_UNDONE);
      Object.assign(this, { future: [], typingAt, isActing: true });
      queueMicrotask(() => (this.isActing = false));
    }
    [this.undo.disabled, this.redo.disabled] = [!this.past.length, !this.future.length];
  }

  travel(from, to) {
    to.push(this.recorded);
    this.recorded = this.typingAt = null;
    this.load(from.pop());
    if (!from.length) (this.undo.disabled ? this.redo : this.undo).focus();
  }

  goBack() {
    this.load(this.withSeedShown(this.shown.composition));
  }

  withSeedShown(composition) {
    return { ...composition, fields: { ...composition.fields, seed: this.results.result.seed } };
  }

  changed(address, isTyped) {
    this.record(isTyped && address);
    this.composer.summarise();
    this.compareWithShown();
    if (this.results.source.value === "now") this.results.prepare();
    // A run's problem may be mended anywhere. A note stays until its control or the model changes.
    const concerns = at => !address || address === "model" || `${address}.`.startsWith(`${at}.`);
    for (const source of ["run", "open"]) {
      this.messages[source] = this.messages[source]?.filter(
        ({ at, kind }) => kind === "note" && !concerns(at),
      );
    }
    delete this.messages[`upload ${address}`];
    const isKept = memory.write("composition", this.composer.state, EVERYWHERE);
    const text =
      "The browser cannot store these settings, so a reload would lose them. Save the recipe.";
    this.tell("memory", { problems: isKept ? [] : [{ at: "", text }] });
    this.revision++;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => ["check", "tokens"].forEach(ask => this.check(ask)), PAUSE);
  }

  // One request of each kind at a time, since a tokenizer may take long to fetch.
  async check(ask) {
    if (this.checking.has(ask)) return;
    this.checking.add(ask);
    let answer;
    while (!answer) {
      const { revision, composition } = this;
      answer = await this.server.ask(ask, { composition }, () => this.revision === revision);
    }
    this.checking.delete(ask);
    if (ask === "tokens") this.composer.showModel(answer);
    this.tell(ask, answer);
  }

  compareWithShown() {
    if (!this.results.result) return;
    const alike = [this.shown.composition, this.withSeedShown(this.shown.composition)];
    this.results.showStale(!alike.some(each => isSame(each, this.composer.state)));
  }

  tell(source, { problems = [], notes = [] }) {
    const as = kind => each => ({ ...each, kind });
    this.messages[source] = [...problems.map(as("problem")), ...notes.map(as("note"))];
    const hasPlace = each => each && (!each.at || this.composer.placeOf(each.at));
    const all = Object.values(this.messages).flat().filter(hasPlace);
    this.composer.showMessages(all);
    // While one types, a problem shows at its control alone. After a click, in the bar too.
    const open = all.filter(each => each.kind === "problem");
    if (!open.length) this.insists = false;
    const first =
      open.find(each => !each.at) ??
      (this.insists && (open.find(each => each.at === this.insists) ?? open[0]));
    const title = first && this.composer.titleOf(first);
    const text = first ? `${title ? `${title}: ` : ""}${first.text}` : "";
    if (text === this.alerted) return;
    this.alerted = text;
    const show = first?.at && button("Show", () => this.composer.reveal(first.at));
    const line = make("div", { className: "problem" }, make("span", {}, text), show);
    this.alert.replaceChildren(text && line);
  }

  // The next check takes its own problems back once they are mended.
  refuse(answer, source = answer.is_checked ? "check" : "run") {
    this.insists = answer.problems[0].at || true;
    this.tell(source, answer);
    this.composer.reveal(answer.problems[0].at);
  }

  async generate() {
    const turn = (this.placing = {});
    this.typingAt = null;
    if (!this.run) this.say(this.uploads.size ? "Waiting for the upload" : "Starting", 0);
    const haveArrived = (await Promise.all(this.uploads)).every(Boolean);
    if (this.placing !== turn) return;
    if (!haveArrived) return this.abortStart();
    const run = { id: newId(), composition: this.composition };
    const question = { job_id: run.id, tab: tabId, composition: run.composition };
    const answer = await this.server.ask("generate", question, () => this.placing === turn);
    if (!answer) return this.drop(run);
    this.tell("run", {});
    if (answer.problems) {
      this.abortStart();
      return this.refuse(answer);
    }
    this.placing = null;
    this.insists = false;
    this.drop(this.run); // a new run replaces one's last
    this.follow(run);
  }

  abortStart() {
    this.placing = null;
    if (!this.run) this.say("Nothing ran.");
  }

  drop(run) {
    if (run) this.server.ask("drop", { job_id: run.id, tab: tabId });
  }

  poll(run, isWanted) {
    return this.server.ask("poll", { job_id: run.id, tab: tabId }, isWanted);
  }

  cancel() {
    if (this.run || this.placing) this.say("Cancelled.");
    this.drop(this.run);
    this.placing = null;
    this.setRun(null);
  }

  setRun(run) {
    this.run = run;
    memory.write("jobs", { run, shown: this.shown });
  }

  async follow(run) {
    this.setRun(run);
    let answer;
    while ((answer = await this.poll(run, () => this.run === run))) {
      if (!answer.progress) break;
      this.say(answer.progress, answer.share);
      await sleep(PAUSE);
    }
    if (!answer) return;
    if (answer.result) {
      this.drop(this.shown);
      this.showResult(run, answer);
    } else if (answer.problems) {
      this.say("It did not finish.");
      this.refuse(answer);
      this.drop(run);
    } else {
      const why = answer.is_abandoned ? "this page was away for minutes" : "the server restarted";
      this.say(`The run was dropped, since ${why}. Generate again.`);
    }
    this.setRun(null);
  }

  showResult(run, answer) {
    this.shown = run;
    this.results.show(answer.result, run.id);
    this.compareWithShown();
    this.jump.hidden = false;
    this.say(answer.result.summary);
    if (!run.composition.fields.seed.trim()) {
      const keep = () => this.composer.apply({ seed: answer.result.seed });
      this.status.append(" ", button("Keep this seed", keep));
    }
    // A card's own note, which came before the run, says more.
    const earlier = [this.messages.check, this.messages.tokens].flat();
    const isNew = ({ at }) => !earlier.some(each => each?.at === at);
    this.tell("run", { notes: answer.notes.filter(isNew) });
  }

  async resume({ run, shown }) {
    this.shown = shown;
    if (run) this.follow(run);
    if (!shown) return;
    const answer = await this.poll(shown, () => this.shown === shown);
    if (answer?.result) this.showResult(shown, answer);
  }

  async exports() {
    await Promise.all(this.uploads);
    const answer = await this.server.ask("export", { composition: this.composition });
    if (answer.problems) this.refuse(answer);
    return answer.exports;
  }

  reuse() {
    const latest = this.results.result?.latest;
    if (latest) return this.composer.apply({ image: [latest] });
    this.tell("upload image", {
      notes: [{ at: "image", text: "There is no result yet. Generate one." }],
    });
  }

  // One after the other, so that several pictures keep their order. Each tells if it arrived.
  uploading(source, at, work) {
    const task = Promise.all(this.uploads)
      .then(work)
      .then(
        () => true,
        ({ message, offers }) => this.refuse({ problems: [{ at, text: message, offers }] }, source),
      );
    this.uploads.add(task);
    task.then(() => this.uploads.delete(task));
  }

  take(control, file, use) {
    const [at, source] = [control.address, `upload ${control.address}`];
    const read = async (path, part) => {
      const answer = await this.server.ask("upload", { path, kind: control.plan.kind, part });
      if (answer.problems) throw new Error(answer.problems[0].text);
      const messages = answer.warnings.map(text => ({ at, text }));
      if (answer.parts) {
        const offer = x => [
          `Take its ${x} part`,
          () => this.uploading(source, at, () => read(path, x)),
        ];
        const offers = Object.fromEntries(answer.parts.map(offer));
        throw Object.assign(new Error(answer.warnings[0]), { offers });
      }
      use(answer.value);
      this.tell(source, { notes: messages });
    };
    this.tell(source, { notes: [{ at, text: `Uploading ${file.name}…` }] });
    this.uploading(source, at, async () => read(await this.server.upload(file)));
  }

  open(files) {
    this.uploading("run", "", async () => {
      const paths = await Promise.all(files.map(file => this.server.upload(file)));
      const answer = await this.server.ask("open", { paths, composition: this.composition });
      if (answer.problems) throw new Error(answer.problems[0].text);
      this.load(answer.composition);
      if (!this.run) this.say(`Loaded ${answer.name}.`);
      this.tell("open", answer);
      if (answer.left.length) this.refuse({ problems: answer.left }, "check");
      if (answer.notes.length) this.composer.reveal(answer.notes[0].at);
    });
  }
}

window.diffattnPage = (root, plan, server, upload) =>
  new Page(root, JSON.parse(plan), server, upload);
