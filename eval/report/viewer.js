// The episode viewer, whose plots all follow one step control.

function createVideoPlot(media) {
  const url = URL.createObjectURL(new Blob([decodeBase64(media.video)], { type: "video/mp4" }));
  const video = h("video", { class: "panel", src: url, preload: "auto", playsinline: "" });
  return {
    element: h("figure", null, video),
    renderStep: (step) => (video.currentTime = (Math.min(step, media.frames - 1) + 0.5) / report.frame_rate),
    close: () => URL.revokeObjectURL(url),
  };
}

function createDifferenceBox(episode, steps, firstSteps, goToStep) {
  const { step, actions } = episode.difference;
  const runRows = [[runs[0], firstSteps], [episode.run, steps]].map(([run, { probabilities }], i) =>
    h("div", { class: "inline-list" }, createRunLabel(run), h("b", null, getActionLabel(actions[i])),
      probabilities[step] && createActionLegend(probabilities[step])));
  return h("div", { id: "difference" },
    h("button", { onclick: () => goToStep(step) }, `First differing step: ${step}`), h("div", null, runRows));
}

function createHeading(episode, steps) {
  const details = [
    episode.scene, episode.language,
    ...["spl", "ne", "ndtw"].map((metric) =>
      episode[metric] != null && `${METRIC_LABELS[metric]} ${formatMetric(episode[metric], metric)}`),
    steps.forced_stop && "reached the step limit",
    steps.operated?.length && `an operator took ${steps.operated.length} of the actions`,
    steps.has_recording && !episode.recorded && "its recording is not in this page",
  ];
  return [
    h("h2", { class: "inline-list" }, `Episode ${episode.id}`, createOutcomeBadge(episode),
      createMuted(details.filter(Boolean).join(" · "))),
    episode.instruction && h("blockquote", { dir: "auto", lang: episode.language }, episode.instruction),
  ];
}

function describeStep(steps, stepIndex) {
  const qualifier = (steps.operated?.includes(stepIndex) && "by the operator") ||
    (stepIndex === steps.forcedStepIndex && "forced by the step limit") ||
    (steps.predicted && `truth: ${ACTION_LABELS[steps.actions[stepIndex]]}`);
  return [
    `Step ${stepIndex} of ${steps.actions.length - 1}: `,
    h("b", null, ACTION_LABELS[steps.choices[stepIndex]]), qualifier ? createMuted(` (${qualifier})`) : null,
  ];
}

function createEpisodeViewer() {
  const element = h("section", { id: "episode", tabindex: -1 }), readout = h("output");
  const slider = h("input", { type: "range", min: 0, "aria-label": "Step", oninput: () => goToStep(+slider.value) });
  const playButton = h("button", { onclick: () => (playbackTimer ? pausePlayback() : startPlayback()) }, "Play");
  let displayed = null; // the episode, its steps and its plots; null while loading, and if it has no steps
  let playbackTimer = null, renderCount = 0, pendingRender;

  const getLastStep = () => displayed.steps.actions.length - 1;
  const getStep = () => clamp(parseIndex(view.step) ?? displayed.episode.firstDifferingStep ?? Infinity, 0, getLastStep());

  function goToStep(stepIndex) {
    if (displayed) updateView({ step: clamp(stepIndex, 0, getLastStep()), section: "episode" });
  }

  function renderStep() {
    if (!displayed) return;
    const stepIndex = getStep();
    slider.value = stepIndex;
    setChildren(readout, describeStep(displayed.steps, stepIndex));
    displayed.plots.forEach((plot) => plot.renderStep(stepIndex));
  }

  function startPlayback() {
    if (!displayed) return;
    if (getStep() === getLastStep()) goToStep(0);
    playButton.textContent = "Pause";
    const advanceStep = () => (getStep() < getLastStep() ? updateView({ step: getStep() + 1 }) : pausePlayback());
    playbackTimer = setInterval(advanceStep, 1000 / report.frame_rate);
  }

  function pausePlayback() {
    playButton.textContent = "Play";
    clearInterval(playbackTimer);
    playbackTimer = null;
  }

  async function renderEpisode() {
    const renderIndex = ++renderCount, episode = getSelectedEpisode(), previousPlots = displayed?.plots ?? [];
    pausePlayback();
    displayed = null;
    const steps = await loadSteps(episode);
    const firstSteps = episode.difference && (await loadSteps(episode.first));
    const media = episode.recorded && JSON.parse(readEmbeddedText(`media-${episode.run.index}-${episode.index}`));
    const cachePlot = media?.retained_fractions && (await createCachePlot(media, goToStep));
    previousPlots.forEach((plot) => plot.close?.());
    if (renderIndex !== renderCount) return; // another episode was selected during loading

    const isMissing = view.episode !== "" && view.episode !== episode.id;
    const missingWarning = isMissing && createWarning(createRunLabel(episode.run), ` has no episode ${view.episode}.`);
    const header = [missingWarning, createHeading(episode, steps)];
    if (!steps.actions?.length || !steps.positions.length) {
      return replaceKeepingFocus(element, header, createNote("This log holds no path or actions."));
    }
    const video = media && createVideoPlot(media), actions = createActionPlot(steps, goToStep);
    const path = createPathPlot(episode, steps, firstSteps);
    displayed = { episode, steps, plots: [video, path, actions, cachePlot].filter(Boolean) };
    slider.max = getLastStep();
    replaceKeepingFocus(element, header, firstSteps && createDifferenceBox(episode, steps, firstSteps, goToStep),
      h("div", { class: "controls stepper" }, playButton, slider, readout),
      h("div", { class: "two-columns" }, h("div", null, video?.element, actions.element), path.element), cachePlot?.element);
    renderStep();
  }

  subscribeToView(["run", "episode"], () => (pendingRender = renderEpisode()));
  subscribeToView(["step"], renderStep);
  // Inputs, the slider included, handle arrow keys themselves. In other sections the keys scroll tables.
  addEventListener("keydown", (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!offset || !displayed || hasModifierKey(event) || event.target.closest("input, section:not(#episode)")) return;
    event.preventDefault();
    goToStep(getStep() + offset);
  });
  return { element, pausePlayback, waitUntilRendered: () => pendingRender };
}
