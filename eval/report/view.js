// The view state: all of the user's selections. The URL fragment stores it, and sections render it.

const VIEW_KEYS = [
  "run", "search", "filter", "scene", "language", "sort", "order", "page", "episode", "step", "breakdown", "settings", "section",
];
// Browsers reject frequent history updates. Past this rate, only the last one is written, after a delay.
const [MAX_HISTORY_WRITES, RATE_WINDOW_MS, WRITE_DELAY_MS] = [40, 15000, 250];

// Every value is a string, and "" selects the default.
function parseFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(VIEW_KEYS.map((key) => [key, parameters.get(key) ?? ""]));
}

const formatFragment = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value !== ""))}`;
const parseIndex = (text) => (/^\d+$/.test(text) ? Number(text) : null);
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

const viewListeners = [];
let view = parseFragment(), lastChangedKey = null, recentWriteCount = 0, fragmentTimer = null;

// Calls `render` now, and whenever the value of one of `keys` changes.
function subscribeToView(keys, render) {
  viewListeners.push({ keys, render });
  render();
}

function renderView(nextView) {
  const changedKeys = VIEW_KEYS.filter((key) => nextView[key] !== view[key]);
  view = nextView;
  for (const { keys, render } of viewListeners) if (keys.some((key) => changedKeys.includes(key))) render();
}

function replaceFragment() {
  clearTimeout(fragmentTimer);
  fragmentTimer = null;
  history.replaceState({}, "", formatFragment(view));
}

// Adds a history entry. A step, and each keystroke of a search after the first, update the current entry instead.
function updateView(changes) {
  const nextView = { ...view }, [changedKey] = Object.keys(changes);
  for (const [key, value] of Object.entries(changes)) nextView[key] = String(value);
  if (formatFragment(nextView) === formatFragment(view)) return;
  const replacesEntry = changedKey === "step" || (changedKey === "search" && lastChangedKey === "search");
  lastChangedKey = changedKey;
  if (!replacesEntry) {
    if (fragmentTimer) replaceFragment();
    history.pushState({}, "", formatFragment(nextView));
    return renderView(nextView);
  }
  renderView(nextView);
  if (recentWriteCount < MAX_HISTORY_WRITES) {
    recentWriteCount++;
    setTimeout(() => recentWriteCount--, RATE_WINDOW_MS);
    replaceFragment();
  } else {
    clearTimeout(fragmentTimer);
    fragmentTimer = setTimeout(replaceFragment, WRITE_DELAY_MS);
  }
}

function restoreView() {
  lastChangedKey = null;
  renderView(parseFragment());
  replaceFragment();
}
