// The form and the cards, which show the composition. A control is built once and then stays, so
// that what is being typed in it stays too.
class Composer {
  controls = new Map(); // by address
  cards = new Map(); // by id: {element, messages, drawer, up, down}

  constructor(plan, page) {
    Object.assign(this, { plan, page });
    this.element = make("div", { id: "composer", className: "stack" });
  }

  // With the defaults of whatever a stored composition lacks.
  completed({ fields, cards }) {
    const filled = (plans, values) =>
      Object.fromEntries(plans.map(x => [x.name, values[x.name] ?? structuredClone(x.default)]));
    return {
      fields: filled(
        this.plan.drawers.flatMap(each => each.controls),
        fields,
      ),
      cards: cards.map(card => {
        const plans = this.plan.kinds[card.kind]?.controls;
        return { ...card, values: plans ? filled(plans, card.values) : card.values };
      }),
    };
  }

  load(composition) {
    const wereOpen = this.drawers?.map(each => each.element.open) ?? [];
    this.state = this.completed(structuredClone(composition));
    this.controls.clear();
    this.cards.clear();
    const [main, ...others] = this.plan.drawers.map(({ title, controls }) => {
      return [title, controls.map(each => this.control(each, each.name, this.state.fields))];
    });
    this.drawers = others.map(([title, controls]) => new Drawer(title, controls));
    this.drawers.forEach((drawer, n) => {
      const hasPicture = x => ["pictures", "sketch"].includes(x.plan.kind) && x.summary;
      drawer.element.open = wereOpen[n] || drawer.controls.some(hasPicture);
    });
    this.tokens = {};
    for (const name of ["prompt", "negative"]) {
      this.controls
        .get(name)
        .element.append((this.tokens[name] = make("div", { className: "tokens" })));
    }
    this.controls.get("prompt").input.onkeydown = event => {
      if (event.key !== "Enter" || !event.shiftKey) return;
      event.preventDefault();
      this.page.generate();
    };
    const reuse = button("Use the latest result", () => this.page.reuse());
    this.controls.get("image").buttons.append(reuse);
    [this.ofWorkflow, this.ofProcessors] = [0, 1].map(() => make("div", { className: "stack" }));
    this.workflow = this.chooser("Workflow", true, "None: one generation");
    const adder = this.chooser("Add a processor", false, "Choose one");
    this.workflow.onchange = () => this.chooseWorkflow(this.workflow.value);
    adder.onchange = () => {
      if (adder.value) this.add(adder.value);
      adder.value = "";
    };
    this.element.replaceChildren(
      make(
        "div",
        { className: "panel controls" },
        main[1].map(each => each.element),
      ),
      ...this.drawers.map(each => each.element),
      this.workflow.parentNode,
      this.ofWorkflow,
      make("h2", {}, "Processors"),
      this.ofProcessors,
      adder.parentNode,
    );
    this.arrange();
  }

  control(plan, address, values) {
    this.controls.set(address, new Control(plan, address, values, this.page));
    return this.controls.get(address);
  }

  chooser(label, isWorkflow, blank) {
    const kinds = Object.entries(this.plan.kinds).filter(([, x]) => x.is_workflow === isWorkflow);
    const options = kinds.map(([name, { summary }]) => new Option(`${name}: ${summary}`, name));
    const list = make("select", { id: newId() }, new Option(blank, ""), options);
    make("div", { className: "panel control" }, make("label", { htmlFor: list.id }, label), list);
    return list;
  }

  isWorkflow(card) {
    return Boolean(this.plan.kinds[card.kind]?.is_workflow);
  }

  add(kind) {
    const fresh = { id: newId(), kind, values: {} };
    const [card] = this.completed({ fields: {}, cards: [fresh] }).cards;
    this.state.cards[this.isWorkflow(card) ? "unshift" : "push"](card);
    this.arrange();
    this.page.changed();
    return card;
  }

  remove(card) {
    this.page.remember();
    this.state.cards = this.state.cards.filter(each => each !== card);
    this.arrange();
    this.page.changed();
  }

  move(card, by) {
    const { cards } = this.state;
    const place = cards.indexOf(card);
    [cards[place], cards[place + by]] = [cards[place + by], card];
    this.arrange();
    this.page.changed();
  }

  chooseWorkflow(kind) {
    for (const card of this.state.cards.filter(each => this.isWorkflow(each))) this.remove(card);
    if (!kind) return;
    this.add(kind);
    for (const name of this.plan.kinds[kind].needs) this.open(name);
  }

  // The changes of a message's button.
  apply(changes) {
    this.page.remember();
    for (const [address, value] of Object.entries(changes)) {
      if (address === "workflow") this.chooseWorkflow(value);
      else if (address === "grammar") {
        const card = this.state.cards.find(x => x.kind === "Emphasis") ?? this.add("Emphasis");
        this.controls.get(`${card.id}.grammar`).set(value);
      } else this.controls.get(address)?.set(structuredClone(value));
    }
  }

  arrange() {
    const { cards } = this.state;
    for (const [id, view] of this.cards) {
      if (cards.some(card => card.id === id)) continue;
      view.element.remove();
      this.cards.delete(id);
      for (const key of this.controls.keys())
        if (key.startsWith(`${id}.`)) this.controls.delete(key);
    }
    for (const [list, isWorkflow] of [
      [this.ofWorkflow, true],
      [this.ofProcessors, false],
    ]) {
      const some = cards.filter(card => this.isWorkflow(card) === isWorkflow);
      some.forEach((card, n) => {
        if (!this.cards.has(card.id)) this.cards.set(card.id, this.card(card));
        const { element, up, down } = this.cards.get(card.id);
        if (list.children[n] !== element) list.insertBefore(element, list.children[n] ?? null);
        [up.disabled, down.disabled] = [n === 0, n === some.length - 1];
      });
      if (isWorkflow) this.workflow.value = some[0]?.kind ?? "";
    }
  }

  card(card) {
    const kind = this.plan.kinds[card.kind] ?? { controls: [], summary: "", verdict: "" };
    const controls = kind.controls.map(x => this.control(x, `${card.id}.${x.name}`, card.values));
    const about = kind.about && hint(kind.about);
    const drawer = new Drawer("More settings", controls.slice(kind.main), about);
    drawer.element.hidden = !drawer.controls.length && !about;
    const up = button("↑", () => this.move(card, -1), { title: "Move up" });
    const down = button("↓", () => this.move(card, 1), { title: "Move down" });
    const messages = make("div", { className: "messages" });
    const element = make(
      "section",
      { className: "card stack", "data-at": card.id },
      make(
        "div",
        { className: "card-head row" },
        make("strong", {}, card.kind),
        !kind.is_workflow && [up, down],
        button("Remove", () => this.remove(card)),
      ),
      hint(`${kind.summary} ${kind.verdict}`),
      messages,
      make(
        "div",
        { className: "controls" },
        controls.slice(0, kind.main).map(x => x.element),
      ),
      drawer.element,
    );
    return { element, messages, drawer, up, down };
  }

  placeOf(address) {
    return this.controls.get(address) ?? this.cards.get(address);
  }

  // The names of a message's place that its text does not give.
  titleOf({ at, text }) {
    const card = this.state.cards.find(each => each.id === at.split(".")[0]);
    const names = [card?.kind, this.controls.get(at)?.plan.label];
    return names.filter(name => name && !text.includes(name)).join(", ");
  }

  open(address) {
    const drawer = this.placeOf(address)?.element.closest("details");
    if (drawer) drawer.open = true;
  }

  reveal(address) {
    this.open(address);
    this.placeOf(address)?.messages.scrollIntoView({ block: "center" });
  }

  summarise() {
    for (const drawer of [...this.drawers, ...[...this.cards.values()].map(x => x.drawer)]) {
      drawer.refresh();
    }
  }

  showMessages(messages) {
    for (const [address, place] of [...this.controls, ...this.cards]) {
      const own = messages.filter(each => each.at === address);
      const unique = [...new Map(own.map(each => [each.text, each])).values()];
      if (isSame(unique, place.shown ?? [])) continue;
      place.shown = unique;
      place.messages.replaceChildren(...unique.map(each => this.message(each)));
      if (place.input) place.input.ariaInvalid = own.some(each => each.kind === "problem");
    }
    for (const drawer of this.element.querySelectorAll("details.drawer")) {
      drawer.classList.toggle("has-problem", Boolean(drawer.querySelector(".problem")));
    }
  }

  message({ kind, text, offers = {} }) {
    const buttons = Object.entries(offers).map(([label, offer]) =>
      button(label, typeof offer === "function" ? offer : () => this.apply(offer)),
    );
    return make("div", { className: kind }, make("span", {}, text), buttons);
  }

  showTokens(tokens) {
    for (const [name, place] of Object.entries(this.tokens)) {
      place.replaceChildren(...(tokens[name] ?? []).map(tokenView));
    }
  }
}
