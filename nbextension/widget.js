// This module draws the `view` that the kernel sends. All text is set as textContent, never markup.
// Elements are updated in place, so that scrolling, selection and open sections survive an update.

const SVG = "http://www.w3.org/2000/svg";

function make(tag, className, parent) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  parent?.append(element);
  return element;
}

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Return a function that gives `parent` a child for each item. `create` makes a child's updater. */
function list(parent, tag, create) {
  const updaters = [];
  return (items) => {
    while (updaters.length > items.length) {
      updaters.pop();
      parent.lastChild.remove();
    }
    items.forEach((item, at) => (updaters[at] ??= create(make(tag, "", parent)))(item));
  };
}

function gauge(root) {
  root.className = "nbpar-gauge";
  const label = make("span", "nbpar-label", root);
  const text = make("span", "nbpar-figure", root);
  const track = make("div", "nbpar-track", root);
  const fill = make("div", "nbpar-fill", track);
  const detail = make("span", "nbpar-detail", root);
  track.role = "meter";
  return (data) => {
    const percent = Math.round(100 * Math.min(1, data.share ?? 0));
    root.dataset.name = data.label;
    root.classList.toggle("nbpar-near", data.near);
    write(label, data.label);
    write(text, (data.near ? "⚠ " : "") + data.text);
    write(detail, data.detail);
    track.style.visibility = data.share === null ? "hidden" : "";
    track.ariaLabel = data.label;
    track.ariaValueNow = percent;
    fill.style.width = `${percent}%`;
  };
}

function sparkline(cell) {
  const svg = cell.appendChild(document.createElementNS(SVG, "svg"));
  const line = svg.appendChild(document.createElementNS(SVG, "polyline"));
  svg.setAttribute("viewBox", "0 0 60 14");
  svg.ariaHidden = "true";
  return (values) => {
    // The scale starts at zero, so that noise looks flat and only real growth looks steep.
    const top = Math.max(1, ...values);
    const step = 58 / Math.max(1, values.length - 1);
    const points = values.map((value, at) => `${1 + at * step},${13 - (12 * value) / top}`);
    line.setAttribute("points", points.join(" "));
  };
}

function table(parent, columns) {
  const root = make("table", "", make("div", "nbpar-scroll", parent));
  const head = make("tr", "", make("thead", "", root));
  const titles = columns.map((name) => make("th", `nbpar-${name}`, head));
  const rows = list(make("tbody", "", root), "tr", (row) => {
    const cells = columns.map((name) => make("td", `nbpar-${name}`, row));
    const draw = columns.includes("trend") && sparkline(cells[columns.indexOf("trend")]);
    return (data) => {
      row.classList.toggle("nbpar-child", data.depth > 0);
      row.style.setProperty("--depth", data.depth ?? 0);
      // A host's heading has its name in the first two columns, and its figures in the rest.
      row.classList.toggle("nbpar-host", Boolean(data.heading));
      const spans = data.heading ? { name: 2, item: columns.length - 2 } : null;
      columns.forEach((name, at) => {
        cells[at].hidden = spans !== null && !(name in spans);
        cells[at].colSpan = spans?.[name] ?? 1;
        if (name === "trend") return draw(data.trend);
        write(cells[at], data[name]);
        cells[at].title = name === "name" && data.pid ? `pid ${data.pid}` : data[name];
      });
    };
  });
  return (headings, items) => {
    columns.forEach((name, at) => write(titles[at], headings[name] ?? ""));
    rows(items);
  };
}

function lines(parent, className) {
  return list(make("div", className, parent), "div", (line) => (text) => write(line, text));
}

function render({ model, el }) {
  const root = make("div", "nbpar", el);
  // The kernel cannot tell during a cell whether widgets work, so it always sends text as well.
  const marker = `.${CSS.escape(model.get("fallback"))}`;
  make("style", "", root).textContent =
    `${marker}, .jp-OutputArea-child:has(${marker}) { display: none !important; }`;

  const header = make("div", "nbpar-header", root);
  const title = make("span", "nbpar-title", header);
  const status = make("span", "nbpar-status", header);
  const close = make("button", "nbpar-close", header);
  close.textContent = "Close";
  close.onclick = () => model.send("close");
  const gauges = list(make("div", "nbpar-gauges", root), "div", gauge);
  const warnings = lines(root, "nbpar-warnings");
  root.lastChild.role = "status";
  const columns = ["name", "state", "item", "cpu", "private", "trend", "shared", "fds"];
  const processes = table(root, columns);
  const live = lines(root, "nbpar-live");
  const details = make("details", "nbpar-sent", root);
  const summary = make("summary", "", details);
  const sent = table(details, ["variable", "kind", "once", "each"]);
  const method = make("div", "nbpar-method", root);

  function update() {
    const view = model.get("view");
    write(title, view.title);
    write(status, view.status);
    write(summary, view.sent_summary);
    write(method, view.method);
    close.hidden = !view.standing;
    details.hidden = view.sent.length === 0;
    gauges(view.gauges);
    warnings(view.warnings.map((text) => `⚠ ${text}`));
    processes(view.headings, view.rows);
    live(view.live);
    sent(view.headings, view.sent);
  }

  update();
  model.on("change:view", update);
  return () => model.off("change:view", update);
}

export default { render };
