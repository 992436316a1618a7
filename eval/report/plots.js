// One episode's path and probabilities. Each plot has an `element` and a `renderStep` method.

const GOAL_COLOUR = "#12966f";

async function loadSteps({ run, index }) {
  const block = await decompressGzip(readEmbeddedText(`steps-${run.index}-${Math.floor(index / report.block_size)}`)).json();
  const steps = block[index % report.block_size];
  for (const key of ["positions", "reference", "goals"]) {
    const deltas = steps[key];
    let x = 0, z = 0;
    steps[key] = Array.from({ length: deltas.length / 2 }, (_, i) => [(x += deltas[2 * i] / 100), (z += deltas[2 * i + 1] / 100)]);
  }
  steps.probabilities = Array.from({ length: steps.permille.length / 4 }, (_, i) =>
    steps.permille.slice(4 * i, 4 * i + 4).map((permille) => permille / 1000));
  steps.choices = steps.predicted ?? steps.actions ?? [];
  steps.forcedStepIndex = steps.forced_stop && steps.actions?.at(-1) === 0 ? steps.actions.length - 1 : null;
  // Degrees to the left of -z, before each action.
  let heading = steps.start_heading ?? 0;
  steps.headings = (steps.actions ?? []).map((action) => {
    const previousHeading = heading;
    heading += steps.turn_degrees * ({ TURN_LEFT: 1, TURN_RIGHT: -1 }[ACTIONS[action]] ?? 0);
    return previousHeading;
  });
  return steps;
}

const createLegend = (...entries) =>
  h("figcaption", { class: "inline-list" }, entries.filter(Boolean).map(([colour, text]) => h("span", null, createSwatch(colour), text)));

// Seen from above, with x to the right and -z upwards.
function createPathPlot(episode, steps, firstSteps) {
  const [width, height, radius] = [520, 330, report.success_distance];
  const goalCorners = steps.goals.flatMap(([x, z]) => [[x - radius, z - radius], [x + radius, z + radius]]);
  const allPoints = [...steps.positions, ...steps.reference, ...goalCorners, ...(firstSteps?.positions ?? [])];
  const [xRange, zRange] = [0, 1].map((axis) => allPoints.map((point) => point[axis])).map((v) => [Math.min(...v), Math.max(...v)]);
  const scale = Math.min((width - 40) / Math.max(2, xRange[1] - xRange[0]), (height - 40) / Math.max(2, zRange[1] - zRange[0]));
  const [centreX, centreZ] = [xRange, zRange].map(([min, max]) => (min + max) / 2);
  const toPixels = ([x, z]) => [width / 2 + scale * (x - centreX), height / 2 + scale * (z - centreZ)];
  const formatPoints = (points) => points.map(toPixels).join(" ");
  const createLine = (points, attributes) => svg("polyline", { points: formatPoints(points), ...attributes });
  const createCircle = (point, attributes) => svg("circle", { cx: toPixels(point)[0], cy: toPixels(point)[1], ...attributes });
  const [start, branchPoint, colour] = [steps.positions[0], steps.positions[episode.firstDifferingStep], episode.run.colour];
  const traversedPath = createLine([], { stroke: colour, "stroke-width": 3 });
  const agent = createCircle(start, { class: "agent", r: 6, fill: colour });
  const arrow = svg("path", { class: "heading", d: "M0 -26L7 -4H-7Z", fill: colour });
  const scaleBarMetres = [1, 2, 5, 10, 20, 50].find((size) => size * scale >= 40) ?? 100;
  const element = h("figure", { id: "path" },
    svg("svg", { class: "chart panel", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The path from above" },
      steps.goals.map((goal) => createCircle(goal, { r: radius * scale, fill: GOAL_COLOUR, opacity: 0.13 })),
      steps.goals.map((goal) => createCircle(goal, { r: 5, fill: GOAL_COLOUR })),
      createLine(steps.reference, { class: "reference", stroke: "#8993a3", "stroke-width": 2, "stroke-dasharray": "6 5" }),
      firstSteps && createLine(firstSteps.positions, { stroke: runs[0].colour, "stroke-width": 2, opacity: 0.8 }),
      createLine(steps.positions, { stroke: colour, "stroke-width": 3, opacity: 0.3 }), traversedPath,
      branchPoint && createCircle(branchPoint, { class: "marker", r: 10 }),
      createCircle(start, { r: 3, fill: "currentColor" }),
      svg("text", { x: toPixels(start)[0] + 10, y: toPixels(start)[1] - 8 }, "start"), arrow, agent,
      svg("path", { class: "marker", d: `M14 ${height - 18}v4h${scaleBarMetres * scale}v-4` }),
      svg("text", { x: 14, y: height - 24 }, `${scaleBarMetres} m`)),
    createLegend([colour, episode.run.name], firstSteps && [runs[0].colour, runs[0].name],
      steps.reference.length && ["#8993a3", "reference"], steps.goals.length && [GOAL_COLOUR, `goal, and ${radius} m around it`]),
    steps.start_heading == null && createNote("The agent never moved, so its initial heading is unknown. It is drawn facing up."));
  return {
    element,
    renderStep(step) {
      const visited = steps.positions.slice(0, step + 1), [cx, cy] = toPixels(visited.at(-1));
      updateElement(traversedPath, { points: formatPoints(visited) }, []);
      updateElement(agent, { cx, cy }, []);
      arrow.setAttribute("transform", `translate(${cx} ${cy}) rotate(${-steps.headings[step]})`);
    },
  };
}

// A column of probabilities for each step, over a strip of the actions taken.
function createActionPlot(steps, goToStep) {
  const stepCount = steps.actions.length, chartHeight = steps.probabilities.length ? 100 : -4, height = chartHeight + 14;
  const bars = ACTION_COLOURS.map((colour, action) => {
    const columns = steps.probabilities.map((probabilities, step) => {
      const offset = probabilities.slice(0, action).reduce((sum, probability) => sum + probability, 0);
      return `M${step} ${100 * offset}h1v${100 * probabilities[action]}h-1z`;
    });
    const strip = steps.actions.map((takenAction, step) =>
      (takenAction === action && step !== steps.forcedStepIndex ? `M${step} ${chartHeight + 4}h1v10h-1z` : ""));
    return svg("path", { fill: colour, d: columns.join("") + strip.join("") });
  });
  const forcedStop = steps.forcedStepIndex != null &&
    svg("path", { class: "forced", d: `M${steps.forcedStepIndex} ${chartHeight + 4}h1v10h-1z` },
      svg("title", null, "Stop forced by the step limit"));
  const cursor = svg("rect", { class: "marker", width: 1, height });
  const seekToPointer = (event) => {
    const box = chart.getBoundingClientRect();
    if (event.buttons) goToStep(Math.floor((stepCount * (event.clientX - box.left)) / box.width));
  };
  const chart = svg("svg", {
    class: "actions", viewBox: `0 0 ${stepCount} ${height}`, height, preserveAspectRatio: "none",
    role: "img", "aria-label": "Actions over time", onpointerdown: seekToPointer, onpointermove: seekToPointer,
  }, bars, forcedStop, cursor);
  const caption = h("div");
  const stripLabel = steps.predicted ? "the ground truth's actions" : "the actions taken";
  return {
    element: h("figure", { id: "actions" },
      h("h3", null, steps.probabilities.length ? `Action probabilities, above ${stripLabel}` : "Actions"), chart, caption),
    renderStep(step) {
      cursor.setAttribute("x", step);
      setChildren(caption, createActionLegend(steps.probabilities[step]));
    },
  };
}

const createActionLegend = (probabilities) => createLegend(...ACTION_LABELS.map((label, i) =>
  [ACTION_COLOURS[i], probabilities ? `${label} ${formatMetric(100 * probabilities[i])}%` : label]));
