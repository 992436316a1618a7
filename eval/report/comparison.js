// Compares each later run with the first, and plots the success rate against memory usage.

function createComparisonSection() {
  if (runs.length < 2) return null;
  const rateMetrics = METRICS.filter((metric) => metric !== "ne");
  const computeAxisLimit = (metrics) => Math.max(1e-9, ...report.comparisons.flatMap(({ differences }) =>
    metrics.flatMap((metric) => differences[metric]?.interval ?? differences[metric]?.mean ?? 0).map(Math.abs)));
  const blocks = runs.slice(1).map((run) => {
    const { episodes, differences, gained, lost, with_actions, first_differences, notes } = run.comparison;
    const rows = METRICS.filter((metric) => differences[metric]).map((metric) => {
      const { first, other, mean, interval } = differences[metric];
      const limit = computeAxisLimit(metric === "ne" ? ["ne"] : rateMetrics);
      const isSignificant = interval && interval[0] * interval[1] > 0, isBetter = mean > 0 !== (metric === "ne");
      const changeBadge = isBetter ? createBadge("success", "better") : createBadge("failure", "worse");
      return h("tr", null, createTextCell(METRIC_LABELS[metric]), [first, other].map((value) => createCell(formatMetric(value, metric))),
        createCell(h("b", null, formatSigned(mean, metric))), createCell(createMuted(formatInterval(interval, metric, formatSigned))),
        createCell(createErrorBar(mean, interval, run.colour, [-limit, limit])),
        createCell(isSignificant ? changeBadge : createMuted(interval ? "no clear change" : "too few routes to tell")));
    });
    return [
      h("h3", { class: "inline-list" }, createRunLabel(run), "against", createRunLabel(runs[0])),
      h("p", null, `${formatCount(episodes, "shared episode")}. `,
        differences.sr && `Successes gained: ${formatNumber(gained)}, and lost: ${formatNumber(lost)}. `,
        with_actions > 0 && `The actions differ in ${formatNumber(first_differences.length)}.`),
      notes.map((text) => createWarning(text)),
      rows.length > 0 && createTable(["", createRunLabel(runs[0]), createRunLabel(run), "Difference", "95% interval", "", ""], rows),
    ];
  });
  const charts = [["cache_mib", "Mean retained cache (MiB)"], ["peak_device_mib", "Peak device memory (MiB)"]]
    .map(([key, label]) => createMemoryChart(key, label)).filter(Boolean);
  return createSection("comparison", "Comparison", blocks,
    createNote("Each difference is taken episode by episode, and its interval from a bootstrap of whole routes. ",
      "Intervals are not widened for the number of comparisons."),
    charts.length > 0 && [
      h("h3", null, "SR against memory"), h("div", { class: "two-columns", id: "memory-charts" }, charts),
      createNote("Each point is over all of its run's episodes. A hollow one is not known to cover its whole split."),
    ]);
}

// Returns round numbers from 0 to just above `maxValue`.
function computeTicks(maxValue) {
  const unit = 10 ** Math.floor(Math.log10(maxValue / 4));
  const step = unit * [1, 2, 5, 10].find((factor) => 5 * factor * unit >= maxValue);
  return Array.from({ length: Math.floor(maxValue / step) + 2 }, (_, i) => +(i * step).toPrecision(6));
}

function createMemoryChart(key, label) {
  const plottedRuns = runs.filter((run) => run[key] != null && run.sr != null);
  if (!plottedRuns.length) return null;
  const xTicks = computeTicks(Math.max(...plottedRuns.map((run) => run[key])) || 1);
  const yTicks = computeTicks(Math.max(...plottedRuns.map((run) => run.intervals.sr[1]))).filter((tick) => tick <= 100);
  const toX = (mib) => 44 + (460 * mib) / xTicks.at(-1), toY = (sr) => 200 - (188 * sr) / yTicks.at(-1);
  const points = plottedRuns.map((run) => svg("g", { stroke: run.colour, "stroke-width": 2 },
    svg("title", null, `${run.name}: SR ${formatMetric(run.sr)} at ${formatNumber(run[key])} MiB`),
    svg("path", { d: `M${toX(run[key])} ${toY(run.intervals.sr[0])}V${toY(run.intervals.sr[1])}`, opacity: 0.5 }),
    svg("circle", { cx: toX(run[key]), cy: toY(run.sr), r: 5, fill: run.status === "complete" ? run.colour : "none" })));
  return h("figure", null,
    svg("svg", { class: "chart", viewBox: "0 0 530 240", role: "img", "aria-label": `SR against ${label}` },
      yTicks.map((tick) => [svg("path", { class: "axis", d: `M44 ${toY(tick)}H504` }),
        svg("text", { x: 36, y: toY(tick) + 4, "text-anchor": "end" }, String(tick))]),
      xTicks.map((tick) => svg("text", { x: toX(tick), y: 216, "text-anchor": "middle" }, formatNumber(tick))),
      svg("text", { x: 274, y: 235, "text-anchor": "middle" }, label), svg("text", { x: 0, y: 110 }, "SR"), points),
    h("figcaption", { class: "inline-list" },
      plottedRuns.map((run) => h("span", null, createRunLabel(run), " ", createMuted(formatNumber(+run[key].toPrecision(4)), " MiB")))));
}
