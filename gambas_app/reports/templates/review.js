const STATE_CLASSES = { pass: "done", fail: "failed", lapsed: "stale", unrated: "missing" };
const store = new RatingStore(STUDY);
const getElement = (id) => document.getElementById(id);
const getFigureUrl = (scan, name) => `${STUDY.prefix}${scan.directory}/${name}`;
const getScanName = (scan) => scan.source.split("/").at(-1).split(".")[0];
const needsRating = (scan) => ["unrated", "lapsed"].includes(store.getState(scan));
// The list changes only with the filters, so that Back returns to a scan that was just rated.
let scans = [];
let index = 0;

function applyFilters() {
  const [state, flag, group, name] = ["rating", "flag", "group", "name"].map((id) => getElement(`${id}-filter`).value);
  scans = STUDY.scans.filter(
    (scan) =>
      (!state || (state === "unrated" ? needsRating(scan) : store.getState(scan) === state)) &&
      (!flag || scan.flags.includes(flag)) &&
      (!group || scan.group === group) &&
      scan.source.toLowerCase().includes(name.trim().toLowerCase()),
  );
  getElement("sheet").replaceChildren(...scans.map(createTile));
  showScan(Math.max(scans.findIndex(needsRating), 0));
}

function createTile(scan, tileIndex) {
  const image = createElement("img", { loading: "lazy", alt: "", src: getFigureUrl(scan, scan.figures[1]) });
  const tile = createElement("button", {}, image, getScanName(scan), " ", createElement("b"));
  tile.onclick = () => {
    index = tileIndex;
    toggleSheet();
  };
  return tile;
}

function showScan(newIndex) {
  index = Math.max(Math.min(newIndex, scans.length - 1), 0);
  const scan = scans[index];
  const showsSheet = !getElement("sheet").hidden;
  getElement("empty").hidden = Boolean(scan);
  getElement("scan").hidden = !scan || showsSheet;
  showProgress();
  if (!scan) return;
  if (showsSheet) return showSheet();
  const state = store.getState(scan);
  const createImages = (each, names) => names.map((name) => createElement("img", { src: getFigureUrl(each, name), alt: name }));
  const createRow = ([title, value, threshold, hasFailed]) =>
    createElement(
      "tr",
      { class: hasFailed ? "beyond" : "" },
      ...[title, hasFailed ? `${value} ✗` : value, threshold].map((text) => createElement("td", {}, text)),
    );
  getElement("position").textContent = `${index + 1} of ${scans.length}`;
  getElement("name").textContent = getScanName(scan);
  getElement("name").href = getReportUrl(STUDY.prefix, scan.subject, scan.source);
  getElement("rating").textContent = state === "lapsed" ? "lapsed: the scan has changed" : state;
  getElement("rating").className = `badge ${STATE_CLASSES[state]}`;
  getElement("comment").value = store.getRow(scan.source).comment;
  getElement("summary").textContent = `Age ${scan.age}. Group: ${scan.group}.`;
  getElement("exclusions").textContent = scan.exclusions.length ? `Left out unless you pass it: ${scan.exclusions.join(", ")}.` : "";
  getElement("messages").replaceChildren(...scan.messages.map((text) => createElement("p", {}, text)));
  getElement("checks").replaceChildren(...scan.checks.map(createRow));
  getElement("figures").replaceChildren(...createImages(scan, scan.figures));
  getElement("stacks").replaceChildren(...createImages(scan, scan.stacks));
  getElement("legend").hidden = !scan.stacks.length; // the figures of release 0.1.0 have other colours
  for (const next of scans.slice(index + 1, index + 2)) createImages(next, [...next.figures, ...next.stacks]); // preload
}

function showSheet() {
  const tiles = [...getElement("sheet").children];
  for (const [tileIndex, tile] of tiles.entries()) {
    const state = store.getState(scans[tileIndex]);
    tile.className = state === "unrated" ? "" : STATE_CLASSES[state];
    tile.lastChild.textContent = state === "unrated" ? scans[tileIndex].flags.join(", ") : state;
    tile.setAttribute("aria-current", tileIndex === index);
  }
  tiles[index].scrollIntoView({ block: "nearest" });
}

function showProgress() {
  const ratedCount = STUDY.scans.filter((scan) => !needsRating(scan)).length;
  const unsavedCount = store.countUnsavedEdits();
  getElement("progress").textContent = `${ratedCount} of ${STUDY.scans.length} rated${unsavedCount ? `, ${unsavedCount} not saved` : ""}`;
}

function showNotice(text) {
  getElement("notice").textContent = text;
  getElement("notice").hidden = !text;
}

function rateScan(rating) {
  if (!scans.length) return;
  store.updateRows([[scans[index].source, { rating, fingerprint: scans[index].fingerprint }]]);
  showNotice(rating && index === scans.length - 1 ? "That was the last scan of this list. Save the ratings." : "");
  showScan(rating ? index + 1 : index);
}

function toggleSheet() {
  getElement("sheet").hidden = !getElement("sheet").hidden;
  showScan(index);
}

function saveRatings() {
  const href = URL.createObjectURL(new Blob([store.exportTable()], { type: "text/tab-separated-values" }));
  createElement("a", { href, download: STUDY.filename }).click();
  showNotice(`Put the downloaded file in the output directory as ${STUDY.filename}, and run the group level again.`);
  showProgress();
}

async function loadRatings({ target }) {
  const [file] = target.files;
  try {
    showNotice(`Loaded ${store.importTable(await file.text())} ratings from ${file.name}.`);
    applyFilters();
  } catch (error) {
    showNotice(`${file.name}: ${error.message}`);
  }
  target.value = "";
}

const ACTIONS = {
  pass: () => rateScan("pass"),
  fail: () => rateScan("fail"),
  clear: () => rateScan(null),
  next: () => showScan(index + 1),
  previous: () => showScan(index - 1),
  save: saveRatings,
  "toggle-sheet": toggleSheet,
  "choose-file": () => getElement("load").click(),
};
const KEY_ACTIONS = new Map(
  Object.entries({
    p: ACTIONS.pass,
    f: ACTIONS.fail,
    u: ACTIONS.clear,
    n: ACTIONS.next,
    arrowright: ACTIONS.next,
    arrowleft: ACTIONS.previous,
    s: saveRatings,
    c: toggleSheet,
    m: () => getElement("comment").focus(),
  }),
);

for (const [id, action] of Object.entries(ACTIONS)) getElement(id).onclick = action;
for (const [id, values] of [["flag", STUDY.scans.flatMap((scan) => scan.flags)], ["group", STUDY.scans.map((scan) => scan.group)]]) {
  getElement(`${id}-filter`).append(...[...new Set(values)].sort().map((value) => new Option(value, value)));
}
for (const select of document.querySelectorAll("select")) {
  select.onchange = () => {
    select.blur();
    applyFilters();
  };
}
getElement("name-filter").oninput = applyFilters;
getElement("load").onchange = loadRatings;
getElement("comment").oninput = ({ target }) => {
  store.updateRows([[scans[index].source, { comment: normalizeSpace(target.value) }]]);
  showProgress();
};
document.onkeydown = (event) => {
  if (event.target.matches("input, select")) {
    if (["Enter", "Escape"].includes(event.key)) event.target.blur();
    return;
  }
  const key = event.key.toLowerCase();
  // A held key must not rate scans that no one has seen.
  const isRepeatedLetter = event.repeat && key.length === 1;
  if (KEY_ACTIONS.has(key) && !(event.ctrlKey || event.metaKey || event.altKey || isRepeatedLetter)) {
    event.preventDefault();
    KEY_ACTIONS.get(key)();
  }
};
applyFilters();
