// The page's data, and the formatters and element factories that the sections share.
"use strict";

const readEmbeddedText = (id) => document.getElementById(id).textContent;
const report = JSON.parse(readEmbeddedText("report"));
const COLOURS = ["#2f6fde", "#e0730b", "#12966f", "#b04bc4", "#d43f5e", "#1595b0", "#8a7d1a", "#77808f"];
const runs = report.runs.map((run, index) => ({
  ...run,
  ...JSON.parse(readEmbeddedText(`run-${index}`)),
  index,
  colour: COLOURS[index % COLOURS.length],
  comparison: report.comparisons[index - 1],
}));

const METRIC_LABELS = { sr: "SR", spl: "SPL", os: "OS", ne: "NE (m)", ndtw: "nDTW", sdtw: "SDTW" };
const METRICS = Object.keys(METRIC_LABELS);
const ACTIONS = ["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT"];
const ACTION_LABELS = ["stop", "forward", "left", "right"];
const ACTION_COLOURS = ["#d43f5e", "#9db4d6", "#12966f", "#e9ab2b"];

// Strings become text nodes, never markup, which prevents HTML injection.
function updateElement(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key === "style") Object.assign(element.style, value);
    else if (key.startsWith("on")) element[key] = value;
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  return setChildren(element, children);
}

function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// If the focus was in `container`, it moves to the new element with the same data-focus-key, or else to `container`.
function replaceKeepingFocus(container, ...children) {
  const hadFocus = container.contains(document.activeElement), focusKey = document.activeElement?.dataset.focusKey;
  setChildren(container, children);
  if (!hadFocus) return;
  const candidates = [...container.querySelectorAll("[data-focus-key]")];
  (candidates.find((element) => element.dataset.focusKey === focusKey) ?? container).focus({ preventScroll: true });
}

const hasModifierKey = (event) => event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;

const h = (tag, attributes, ...children) => updateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  updateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const formatNumber = (number) => number.toLocaleString("en");
const formatMetric = (value, metric) => (value == null ? "–" : value.toFixed(metric === "ne" ? 2 : 1));
const formatCount = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
function formatSigned(value, metric) {
  const magnitude = formatMetric(Math.abs(value), metric);
  return Number(magnitude) === 0 ? magnitude : (value < 0 ? "−" : "+") + magnitude;
}
const formatInterval = (interval, metric, format = formatMetric) =>
  interval ? interval.map((bound) => format(bound, metric)).join(" to ") : "no interval";
const createMuted = (...text) => h("span", { class: "muted" }, text);
const createNote = (...text) => h("p", { class: "note" }, text);
const createWarning = (...text) => h("p", { class: "warning" }, text);
const createSwatch = (colour) => h("i", { class: "swatch", style: { background: colour } });
const createBadge = (kind, text) => h("span", { class: `badge ${kind}` }, text);
const createRunLabel = (run) => h("span", { class: "run" }, createSwatch(run.colour), run.name);
const createStatusBadge = (run) => createBadge(run.status === "complete" ? "success" : "caution", run.status);
const createSection = (id, title, ...children) => h("section", { id, tabindex: -1 }, h("h2", null, title), children);
const createTextCell = (...children) => h("td", { class: "left" }, children);
const createCell = (...children) => h("td", null, children);

// The first `textColumnCount` columns are left-aligned text, and the others are numbers.
function createTable(headings, rows, textColumnCount = 1) {
  const headerCells = headings.map((text, i) => h("th", { class: i < textColumnCount && "left" }, text));
  return h("div", { class: "scroll" }, h("table", null, h("thead", null, h("tr", null, headerCells)), h("tbody", null, rows)));
}

// A value and its interval, on an axis from `low` to `high`.
function createErrorBar(value, interval, colour, [low, high] = [0, 100]) {
  const toX = (number) => 5 + (150 * (number - low)) / (high - low);
  return svg("svg", { class: "error-bar", viewBox: "0 0 160 14", "aria-hidden": "true" },
    svg("path", { class: "axis", d: `M5 7H155${low < 0 ? "M80 0V14" : ""}` }),
    interval && svg("path", { class: "range", stroke: colour, d: `M${toX(interval[0])} 7H${toX(interval[1])}` }),
    value != null && svg("circle", { cx: toX(value), cy: 7, r: 4, fill: colour }));
}

function decodeBase64(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

const decompressGzip = (base64) =>
  new Response(new Blob([decodeBase64(base64)]).stream().pipeThrough(new DecompressionStream("gzip")));
