// Making elements and wording figures. Text enters the page only as text nodes and attributes.

// h("td.number", {title: "..."}, children...). The attributes may be left out.
function h(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

function table(heads, rows) {
  const row = (tag, cells) => h("tr", cells.map((cell) => h(tag, cell)));
  return h("div.scroll", h("table", heads && row("th", heads), rows.map((own) => row("td", own))));
}

const badge = (state) => h("span.badge", { "data-state": state }, state);
const hint = (text) => h("p.hint", text);
const bar = (fraction) => h("progress", { value: fraction, max: 1 });
const figure = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${figure(100 * share)} %`;
const withoutCommit = (model) => model.replace(/@[0-9a-f]{40}$/, "");
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const distinct = (values) => [...new Set(values)];

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${figure(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  if (seconds < 90) return `${seconds < 10 ? seconds.toFixed(1) : Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// A titled part of the page. It is rebuilt only when its data change, so that a live page keeps
// the reader's selection.
class Section {
  constructor(parent, id, title, { half = false, about = "" } = {}) {
    this.body = h("div");
    this.element = h(half ? "section.half" : "section", { id, hidden: "" });
    this.element.append(h("header", title && h("h2", title), about && hint(about)), this.body);
    parent.append(this.element);
  }

  // An empty list hides it.
  show(data, build) {
    const key = JSON.stringify(data);
    if (key === this.key) return;
    this.key = key;
    this.element.hidden = key === "[]";
    this.body.replaceChildren(this.element.hidden ? "" : h("div", build(data)));
  }
}
