// The episodes of one run. Only one page of them is ever in the document.

const PAGE_SIZE = 12;

const getActionLabel = (name) => ACTION_LABELS[ACTIONS.indexOf(name)] ?? "ended";

function createOutcomeBadge(episode) {
  if (episode.sr == null) return createMuted("not scored");
  if (episode.failed) return createBadge("failure", "error");
  if (isUnreachable(episode)) return createBadge("caution", "unreachable");
  return episode.sr ? createBadge("success", "success") : createBadge("failure", "failure");
}

// Each column is a sort key, a heading and a function that renders an episode's cell.
function getColumns(run) {
  const renderId = ({ id, recorded }) =>
    createTextCell(h("button", { class: "link", "data-focus-key": `episode ${id}` }, id), recorded && createBadge("neutral", "video"));
  const renderText = (episode, key) => h("td", { class: `left ${key}`, title: episode[key] }, episode[key]);
  const renderMetric = (episode, key) => createCell(formatMetric(episode[key], key));
  const renderDifference = ({ difference, first }) => difference
    ? createCell(h("b", null, String(difference.step)), " ", createMuted(difference.actions.map(getActionLabel).join(" → ")))
    : createCell(createMuted(first ? "same" : "–"));
  const baseColumns = [
    ["id", "Episode", renderId],
    ["scene", "Scene", renderText],
    ["language", "Language", renderText],
    ["instruction", "Instruction", renderText],
    ["sr", "Outcome", (episode) => createCell(createOutcomeBadge(episode))],
    ...["spl", "ne", "ndtw"].map((metric) => [metric, METRIC_LABELS[metric], renderMetric]),
    ["accuracy", "Accuracy", renderMetric],
    ["shortest", "Route (m)", renderMetric],
    ["steps", "Steps", (episode) => createCell(String(episode.steps ?? "–"))],
  ];
  return [
    ...baseColumns.filter(([key]) => key in run.columns),
    run.comparison?.differences.sr &&
      ["firstSr", "First run", ({ first }) => createCell(first ? createOutcomeBadge(first) : createMuted("–"))],
    run.comparison?.with_actions && ["firstDifferingStep", "First differing step", renderDifference],
  ].filter(Boolean);
}

const updateTableView = (changes) => updateView({ ...changes, section: "episodes" });

// The controls are created once and updated in place, so that they keep the focus.
function createTableControls() {
  const createMenu = (key, label) =>
    h("select", { "aria-label": label, onchange: ({ target }) => updateTableView({ [key]: target.value, page: "" }) });
  const menus = { filter: createMenu("filter", "Show"), scene: createMenu("scene", "scene"), language: createMenu("language", "language") };
  const runMenu = h("select", {
    "aria-label": "Run",
    onchange: () => updateTableView({ run: runMenu.value, episode: view.episode || getSelectedEpisode().id }),
  }, runs.map((run) => h("option", { value: run.name }, run.name)));
  const search = h("input", {
    type: "search", placeholder: "Search ids, scenes and instructions", "aria-label": "Search",
    oninput: () => updateTableView({ search: search.value, page: "" }),
  });

  function setOptions(key, options) {
    setChildren(menus[key], options.map(([value, text]) => h("option", { value }, text)));
    menus[key].selectedIndex = Math.max(0, options.findIndex(([value]) => value === view[key]));
    menus[key].hidden = options.length === 1;
  }
  // A selected option stays listed even if this run has no such episode.
  subscribeToView(["run", ...Object.keys(menus)], () => {
    const run = getSelectedRun();
    runMenu.value = run.name;
    const filters = [...FILTERS].filter(([key, [, predicate]]) => key === view.filter || getEpisodes(run).some(predicate));
    setOptions("filter", [["", "All episodes"], ...filters.map(([key, [label]]) => [key, label])]);
    for (const key of ["scene", "language"]) {
      const values = [...new Set(run.columns[key]).add(view[key])].filter(Boolean).sort(compareText);
      setOptions(key, [["", `Any ${key}`], ...values.map((value) => [value, value])]);
    }
  });
  subscribeToView(["search"], () => search.value !== view.search && (search.value = view.search));
  return h("div", { class: "controls" }, runs.length > 1 && runMenu, search, Object.values(menus));
}

function createEpisodeSection() {
  const body = h("div", { tabindex: -1 }), rowRange = createMuted();
  let pageNumber, pageCount;
  const [previous, next] = [["Previous", -1], ["Next", 1]].map(([label, offset]) =>
    h("button", { onclick: () => updateTableView({ page: clamp(pageNumber + offset, 1, pageCount) }) }, label));

  function sortBy(key) {
    const order = key === view.sort && view.order !== "descending" ? "descending" : "";
    updateTableView({ sort: key, order, page: "" });
  }

  function openEpisode(episode) {
    updateView({ episode: episode.id, step: "", section: "episode" });
    scrollToSection();
  }

  subscribeToView(["run", "search", "filter", "scene", "language", "sort", "order", "page", "episode"], () => {
    const run = getSelectedRun(), columns = getColumns(run), selectedEpisode = getSelectedEpisode();
    const sortIndex = columns.findIndex(([key]) => key === view.sort);
    const episodes = selectEpisodes(run, columns[sortIndex]?.[0]);
    pageCount = Math.max(1, Math.ceil(episodes.length / PAGE_SIZE));
    pageNumber = clamp(parseIndex(view.page) ?? 1, 1, pageCount);
    const start = (pageNumber - 1) * PAGE_SIZE, visible = episodes.slice(start, start + PAGE_SIZE);
    const rows = visible.map((episode) =>
      h("tr", { class: episode === selectedEpisode && "selected", onclick: () => openEpisode(episode) },
        columns.map(([key, , renderCell]) => renderCell(episode, key))));
    const headings = columns.map(([key, title]) => h("button", { "data-focus-key": `sort ${key}`, onclick: () => sortBy(key) }, title));
    const textColumnCount = columns.filter(([key]) => ["id", "scene", "language", "instruction"].includes(key)).length;
    replaceKeepingFocus(body, createTable(headings, rows, textColumnCount));
    body.querySelectorAll("th")[sortIndex]?.setAttribute("aria-sort", view.order === "descending" ? view.order : "ascending");
    const [first, last, total] = [start + 1, start + visible.length, episodes.length].map(formatNumber);
    setChildren(rowRange, episodes.length ? `${first} to ${last} of ${total}` : "No episode matches.");
    // A button with the `disabled` attribute would lose the focus.
    previous.ariaDisabled = pageNumber === 1;
    next.ariaDisabled = pageNumber === pageCount;
  });
  const pager = h("div", { class: "controls pager" }, rowRange, previous, next);
  return createSection("episodes", "Episodes", createTableControls(), body, pager);
}
