// This module draws the `view` that the kernel sends. All text is set as textContent, never markup.
// Elements are updated in place, so that scrolling, selection and open sections survive an update.
// The widget has no output of its own in most front ends; `display/dashboard.py` says why.

const SVG = "http://www.w3.org/2000/svg";
// After this many milliseconds with no update, the widget says that its figures are old.
const SILENCE = 4000;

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

/** Return an updater for an item's cell. If the item is too long, its start is cut and not its end. */
function itemText(cell) {
  const box = make("div", "", cell);
  const number = make("span", "", box);
  const value = make("bdi", "", make("span", "nbpar-value", box));
  return (text) => {
    const start = text.match(/^item \d+ \(/)?.[0] ?? "";
    write(number, start);
    write(value, text.slice(start.length));
  };
}

function table(parent, columns) {
  const root = make("table", "", make("div", "nbpar-scroll", parent));
  const head = make("tr", "", make("thead", "", root));
  const titles = columns.map((name) => make("th", `nbpar-${name}`, head));
  const rows = list(make("tbody", "", root), "tr", (row) => {
    const cells = columns.map((name) => make("td", `nbpar-${name}`, row));
    const line = make("td", "nbpar-line", row);
    const drawers = { trend: sparkline, item: itemText };
    const draw = columns.map((name, at) => drawers[name]?.(cells[at]));
    return (data) => {
      row.classList.toggle("nbpar-child", data.depth > 0);
      row.style.setProperty("--depth", data.depth ?? 0);
      row.classList.toggle("nbpar-host", Boolean(data.heading));
      write(line, data.line ?? "");
      line.title = data.line ?? "";
      line.hidden = !data.line;
      columns.forEach((name, at) => {
        if (draw[at]) draw[at](data[name]);
        else write(cells[at], data[name]);
        if (name === "trend") return;
        cells[at].title = name === "name" && data.pid ? `pid ${data.pid}` : data[name];
      });
    };
  });
  return (headings, items) => {
    columns.forEach((name, at) => write(titles[at], headings[name] ?? ""));
    rows(items);
  };
}

/** Draw a line that a worker is still writing. If it is a tqdm bar, it gets a real one. */
function liveLine(root) {
  const before = make("span", "", root);
  const track = make("div", "nbpar-track", root);
  const fill = make("div", "nbpar-fill", track);
  const after = make("span", "", root);
  track.role = "progressbar";
  return (line) => {
    const text = line.replace(/\x1b\[[\d;?]*[a-zA-Z]/g, "");
    const bar = text.match(/^(.*?(\d+)%)\|[^|]*\|(.*)$/);
    root.className = bar ? "nbpar-bar" : "";
    write(before, bar ? bar[1] : text);
    write(after, bar ? bar[3].trim() : "");
    track.hidden = !bar;
    track.ariaValueNow = bar?.[2] ?? null;
    fill.style.width = `${bar?.[2] ?? 0}%`;
  };
}

/** Cancel a job on the control channel. A widget's own message may wait for the running cell. */
function cancelAtOnce(model) {
  const kernel = model.widget_manager?.kernel;
  const marker = model.get("marker");
  const header = {
    msg_id: `nbpar-${marker}-${Date.now()}`,
    msg_type: "nbpar_cancel_request",
    session: kernel?.clientId,
    username: "",
    date: new Date().toISOString(),
    version: "5.3",
  };
  const message = { channel: "control", header, parent_header: {}, metadata: {}, content: { marker }, buffers: [] };
  kernel?.sendControlMessage?.(message, false, true);
}

/** Build the widget's elements. Return their root, and the functions that change them. */
function dashboard(model) {
  const root = make("div", "nbpar");
  const header = make("div", "nbpar-header", root);
  const title = make("span", "nbpar-title", header);
  const status = make("span", "nbpar-status", header);
  const button = make("button", "nbpar-button", header);
  button.onclick = () => {
    button.disabled = true;
    model.send("button");
    if (model.get("view").button === "Cancel") cancelAtOnce(model);
  };
  const notice = make("div", "nbpar-notice", root);
  notice.role = "status";
  const gauges = list(make("div", "nbpar-gauges", root), "div", gauge);
  const warning = (line) => (text) => write(line, `⚠ ${text}`);
  const warnings = list(make("div", "nbpar-warnings", root), "div", warning);
  root.lastChild.role = "status";
  const columns = ["name", "state", "item", "cpu", "private", "trend", "shared", "gpu", "fds"];
  const processes = table(root, columns);
  const live = list(make("div", "nbpar-live", root), "div", liveLine);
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
    write(button, view.button);
    button.hidden = !view.button;
    details.hidden = view.sent.length === 0;
    root.classList.toggle("nbpar-has-gpu", view.has_gpu);
    gauges(view.gauges);
    warnings(view.warnings);
    processes(view.headings, view.rows);
    live(view.live);
    sent(view.headings, view.sent);
    markOld("");
  }

  /** Say why the figures are not current, or with "" that they are. */
  function markOld(reason) {
    write(notice, reason && `${reason} This snapshot was taken ${model.get("view").taken}.`);
    notice.hidden = !reason;
    root.classList.toggle("nbpar-old", Boolean(reason));
  }

  return { root, update, markOld };
}

/** Keep a dashboard in the element that `findPlace` returns. Return a function that stops that. */
function mount(model, findPlace) {
  const { root, update, markOld } = dashboard(model);
  const holder = make("div");
  // The kernel cannot tell during a cell whether widgets work, so it always sends text as well.
  const text = `.nbpar-text-${CSS.escape(model.get("marker"))}`;
  make("style", "", holder).textContent =
    `${text}, .jp-OutputArea-child:has(${text}) { display: none !important; }`;
  holder.append(root);
  let heard = performance.now();

  function place() {
    const parent = findPlace();
    if (!parent || holder.parentNode === parent) return;
    parent.replaceChildren(holder);
    // With this class, JupyterLab would style the widget's table as it does a DataFrame.
    parent.parentElement?.classList.remove("jp-RenderedHTMLCommon");
  }

  function onView() {
    heard = performance.now();
    update();
  }

  function onKernelGone() {
    stop();
    markOld("This has ended, because its kernel was restarted or shut down.");
    root.querySelector(".nbpar-button").hidden = true;
  }

  function fold() {
    const line = make("div", "nbpar-last-line");
    line.textContent = model.get("last_line");
    root.replaceWith(line);
  }

  // Usually the kernel now removes the anchor. A page that was reloaded does not hear of that.
  function onLastLine() {
    stop();
    fold();
  }

  function check() {
    // JupyterLab's widget manager has the kernel. In other front ends, only silence tells.
    const kernel = model.widget_manager?.kernel;
    if (kernel === null || /dead|restarting/.test(kernel?.status)) onKernelGone();
    else if (performance.now() - heard > SILENCE) markOld("The kernel is busy with other code, or has ended.");
  }

  function stop() {
    clearInterval(timer);
    observer.disconnect();
    for (const [event, listener] of events) model.off(event, listener);
  }

  const events = Object.entries({
    "change:view": onView,
    "change:last_line": onLastLine,
    comm_live_update: onKernelGone,
  });
  for (const [event, listener] of events) model.on(event, listener);
  const hasEnded = model.get("last_line") !== null;
  const timer = setInterval(hasEnded ? place : check, 250);
  // The anchor may come later, and is a new element after `clear_output` or if the cell is moved.
  const observer = new MutationObserver(() => holder.isConnected || place());
  if (hasEnded) {
    fold();
  } else {
    observer.observe(document.body, { childList: true, subtree: true });
    update();
  }
  place();
  return stop;
}

function initialize({ model }) {
  const anchor = `nbpar-anchor-${model.get("marker")}`;
  return mount(model, () => document.getElementsByClassName(anchor)[0]);
}

const render = ({ model, el }) => mount(model, () => el);

export default { initialize, render };
