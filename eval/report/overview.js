// The sections with each run's metrics, the paper's results, the breakdowns and the settings.

const createScoreCell = (run, metric, className) => (run[metric] == null
  ? createCell(createMuted(run.scored ? "not measured" : "not scored"))
  : createCell(h("b", { class: className }, formatMetric(run[metric], metric)),
    h("small", null, formatInterval(run.intervals[metric], metric))));

function createSummarySection() {
  const rows = runs.map((run) =>
    h("tr", null,
      createTextCell(createRunLabel(run), h("div", null, createStatusBadge(run))),
      createCell(formatNumber(run.episodes), run.routes != null && h("small", null, formatCount(run.routes, "route"))),
      METRICS.map((metric) => createScoreCell(run, metric, "score"))));
  const warnings = runs.flatMap((run) =>
    [run.unreachable > 0 && `Unreachable goals: ${run.unreachable}. They count as failures, and are excluded from NE.`, ...run.notes]
      .filter(Boolean)
      .map((text) => createWarning(createRunLabel(run), " ", text)));
  return createSection("summary", "Summary",
    createTable(["Run", "Episodes", ...Object.values(METRIC_LABELS)], rows), warnings, createAccuracyTable(),
    createNote(
      "Under each mean is its 95% interval. The instructions of one route are not independent, so SR and OS have ",
      "Wilson's interval with the episodes discounted by how far those of a route agree, and the other means a ",
      `bootstrap of whole routes (${formatNumber(report.resample_count)} seeded resamples; none under ${report.min_routes} routes). `,
      "A rate's interval always allows for rare outcomes that none of the routes showed. ",
      runs.some((run) => run.routes == null) &&
        "Where no number of routes is shown, each episode is taken as a route, which makes intervals too narrow. ",
      describeDtwMethods()));
}

function describeDtwMethods() {
  const descriptions = { exact: "exact DTW", fastdtw: "fastdtw, the approximation in published scores" };
  const measuredRuns = runs.filter((run) => run.ndtw != null);
  const kinds = [...new Set(measuredRuns.map((run) => run.dtw))];
  return kinds.map((kind) => {
    const names = measuredRuns.filter((run) => run.dtw === kind).map((run) => run.name).join(", ");
    return `nDTW${kinds.length > 1 ? ` of ${names}` : ""} uses ${descriptions[kind] ?? "a DTW that the log does not name"}. `;
  });
}

function createAccuracyTable() {
  const rows = runs.filter((run) => run.accuracy).map((run) =>
    h("tr", null, createTextCell(createRunLabel(run)), ["all", ...ACTIONS].map((key) => createCell(formatMetric(run.accuracy[key])))));
  return rows.length > 0 && [
    h("h3", null, "Accuracy along the ground truth, by the true action (%)"),
    createTable(["Teacher-forced run", "all", ...ACTION_LABELS], rows),
  ];
}

function createPaperSection() {
  const tables = Object.entries(report.tables).map(([benchmark, { title, metrics, rows, footnote }]) => {
    const publishedRows = rows.map(([method, observation, values, externalData]) =>
      h("tr", null, createTextCell(method), createTextCell(createMuted(observation)),
        values.map((value, i) => createCell(formatMetric(value, metrics[i]))), createCell(createMuted(externalData ?? "–"))));
    const runRows = runs.filter((run) => run.benchmark === benchmark).map((run) =>
      h("tr", { class: "report-run" }, createTextCell(createRunLabel(run)), createTextCell("This report"),
        metrics.map((metric) => createScoreCell(run, metric)), createCell()));
    const headings = ["Method", "Observation", ...metrics.map((metric) => METRIC_LABELS[metric]), "External data"];
    return [h("h3", null, title), createTable(headings, [publishedRows, runRows], 2),
      createNote("Results from the AdaGeoVLN paper. ", footnote)];
  });
  // Runs that have the same reasons are listed together.
  const runsByReasons = new Map();
  for (const run of runs.filter((run) => !run.benchmark)) {
    const key = JSON.stringify(run.departures);
    runsByReasons.set(key, [...(runsByReasons.get(key) ?? []), run]);
  }
  const reasons = [...runsByReasons.values()].map((group) => [
    h("p", { class: "inline-list" }, "Not comparable with the paper's tables:", group.map(createRunLabel)),
    h("ul", null, group[0].departures.map((text) => h("li", null, text))),
  ]);
  return createSection("paper", "Beside the paper", tables, reasons);
}

function createBreakdownSection() {
  const kinds = [["length", "Route length"], ["scene", "Scene"], ["language", "Language"]]
    .filter(([kind]) => runs.some((run) => run.scored && run.breakdowns[kind].length));
  if (!kinds.length) return null;
  const body = h("div", { class: "height-limited" });
  const tabs = kinds.map(([kind, title]) =>
    h("button", { onclick: () => updateView({ breakdown: kind, section: "breakdowns" }) }, title));
  subscribeToView(["breakdown"], () => {
    const tabIndex = Math.max(0, kinds.findIndex(([kind]) => kind === view.breakdown));
    const [kind, title] = kinds[tabIndex];
    const groups = runs.flatMap((run) => run.breakdowns[kind].map((group) => ({ run, ...group })));
    groups.sort((a, b) => compareText(a.name, b.name));
    const rows = groups.map((group, i) => {
      const isRepeated = groups[i - 1]?.name === group.name;
      return h("tr", { class: isRepeated && "continued" },
        createTextCell(!isRepeated && group.name), createTextCell(createRunLabel(group.run)),
        createTextCell(createErrorBar(group.sr, group.intervals.sr, group.run.colour), createMuted(formatInterval(group.intervals.sr))),
        createCell(formatNumber(group.episodes)), METRICS.map((metric) => createCell(formatMetric(group[metric], metric))));
    });
    setChildren(body, createTable([title, "Run", "SR, with its 95% interval", "Episodes", ...Object.values(METRIC_LABELS)], rows, 3));
    tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", i === tabIndex));
  });
  return createSection("breakdowns", "Breakdowns", h("div", { class: "controls" }, tabs), body,
    kinds[0][0] === "length" && createNote("A route's length is the shortest path from its start to its goal."));
}

function createSetupSection() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.setup)))];
  if (!keys.length) return null;
  const formatValue = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));
  const createSetupTable = (selectedKeys) => createTable(["", ...runs.map(createRunLabel)],
    selectedKeys.map((key) => h("tr", null, createTextCell(createMuted(key)),
      runs.map((run) => createTextCell(formatValue(run.setup[key]))))), Infinity);
  const differingKeys = keys.filter((key) =>
    new Set(runs.filter((run) => key in run.setup).map((run) => formatValue(run.setup[key]))).size > 1);
  const details = h("details", null, h("summary", null, "Every setting and version"), createSetupTable(keys));
  details.ontoggle = () =>
    details.open !== (view.settings === "all") && updateView({ settings: details.open ? "all" : "", section: "setup" });
  subscribeToView(["settings"], () => (details.open = view.settings === "all"));
  const differences = differingKeys.length > 0 && [h("h3", null, "Where the runs differ"), createSetupTable(differingKeys)];
  return createSection("setup", "What was run", differences, details);
}
