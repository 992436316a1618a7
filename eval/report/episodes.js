// The run and the episodes that the view selects.

const compareText = new Intl.Collator("en", { numeric: true }).compare;
const isUnreachable = (episode) => episode.sr != null && episode.ne == null && !episode.failed;

// By the key in the URL fragment: a label and a predicate.
const FILTERS = new Map([
  ["success", ["Successes", (episode) => episode.sr > 0]],
  ["failure", ["Failures", (episode) => episode.sr === 0]],
  ["left-goal", ["Reached the goal, then left", (episode) => episode.sr === 0 && episode.os > 0]],
  ["unreachable", ["Unreachable goals", isUnreachable]],
  ["recorded", ["Recorded", (episode) => episode.recorded]],
  ["different", ["Actions differ from the first run", (episode) => episode.difference]],
  ["gained", ["Gained on the first run", (episode) => episode.sr > 0 && episode.firstSr === 0]],
  ["lost", ["Lost to the first run", (episode) => episode.sr === 0 && episode.firstSr > 0]],
]);

function getEpisodes(run) {
  if (run.episodeCache) return run.episodeCache;
  const keys = Object.keys(run.columns), recorded = new Set(run.recorded), paired = new Set(run.paired);
  const firstRunEpisodes = new Map(run.comparison ? getEpisodes(runs[0]).map((episode) => [episode.id, episode]) : []);
  const differences = new Map(run.comparison?.first_differences.map((entry) => [entry.episode_id, entry]));
  run.episodeCache = run.columns.id.map((id, index) => {
    const episode = { run, index, recorded: recorded.has(index), difference: differences.get(id) };
    for (const key of keys) episode[key] = run.columns[key][index];
    episode.first = paired.has(id) ? firstRunEpisodes.get(id) : null;
    episode.firstSr = episode.first?.sr;
    episode.firstDifferingStep = episode.difference?.step;
    return episode;
  });
  return run.episodeCache;
}

const getSelectedRun = () =>
  runs.find((run) => run.name === view.run) ?? runs.find((run) => run.comparison?.with_actions) ?? runs[0];

function getSelectedEpisode() {
  const episodes = getEpisodes(getSelectedRun());
  return episodes.find(({ id }) => id === view.episode) ?? episodes.find(({ recorded }) => recorded) ?? episodes[0];
}

const normalizeText = (text) => text.normalize("NFKC").toLowerCase();

// Returns the filtered episodes in the order of `sortKey`, after those whose id is exactly a search word.
function selectEpisodes(run, sortKey) {
  const query = normalizeText(view.search).trim(), words = query.split(/\s+/).filter(Boolean);
  const matchesSearch = (episode) => {
    episode.searchText ??= normalizeText([episode.id, episode.scene, episode.instruction].join("\n"));
    return words.every((word) => episode.searchText.includes(word));
  };
  const episodes = getEpisodes(run).filter(FILTERS.get(view.filter)?.[1] ?? Boolean).filter((episode) =>
    ["scene", "language"].every((key) => !view[key] || episode[key] === view[key]) && (!query || matchesSearch(episode)));
  const direction = view.order === "descending" ? -1 : 1;
  // Empty cells come last in both directions.
  if (sortKey) episodes.sort(({ [sortKey]: a }, { [sortKey]: b }) =>
    a == null || b == null ? (a == null) - (b == null) : direction * (typeof a === "string" ? compareText(a, b) : a - b));
  const hasExactId = ({ id }) => [query, ...words].includes(normalizeText(id));
  return query ? [...episodes.filter(hasExactId), ...episodes.filter((episode) => !hasExactId(episode))] : episodes;
}
