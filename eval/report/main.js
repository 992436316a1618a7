// Assembles the page, and restores its view from the URL fragment.

const viewer = createEpisodeViewer();
const sections = [createSummarySection(), createComparisonSection(), createPaperSection(), createBreakdownSection(),
  createEpisodeSection(), viewer.element, createSetupSection()].filter(Boolean);
setChildren(document.querySelector("main"), sections);
document.title = `Navigation report: ${runs.map((run) => run.name).join(", ")}`;

// Waits for the episode, whose height determines the scroll position.
async function scrollToSection() {
  await viewer.waitUntilRendered();
  const element = sections.find(({ id }) => id === view.section);
  element?.focus({ preventScroll: true });
  element?.scrollIntoView();
}

function createSectionLink({ id, firstChild }) {
  const link = h("a", null, firstChild.textContent);
  subscribeToView(VIEW_KEYS, () => (link.href = formatFragment({ ...view, section: id })));
  link.onclick = (event) => {
    if (hasModifierKey(event)) return;
    event.preventDefault();
    updateView({ section: id });
    scrollToSection();
  };
  return link;
}
setChildren(document.querySelector("nav"), sections.filter((element) => element !== viewer.element).map(createSectionLink));

addEventListener("popstate", ({ state }) => {
  viewer.pausePlayback();
  restoreView();
  // A pasted URL has no state. For Back and Forward, the browser restores the scroll position.
  if (state === null) scrollToSection();
});
if (view.section) {
  // The browser would restore a reloaded page's scroll position before the episode is rendered.
  history.scrollRestoration = "manual";
  scrollToSection().then(() => addEventListener("focusin", () => (history.scrollRestoration = "auto"), { once: true }));
}
