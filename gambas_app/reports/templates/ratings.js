/** The ratings that `group` read, under the reviewer's later edits, which the browser stores. */
class RatingStore {
  static COLUMNS = ["source", "rating", "comment", "fingerprint"];

  constructor(study) {
    this.baseline = new Map(Object.entries(study.ratings));
    this.scans = new Map(study.scans.map((scan) => [scan.source, scan]));
    this.key = `gambas-bids ${new URL(study.prefix + study.filename, location)}`;
    this.readEdits();
    // Once `group` has read another row for a scan, that row replaces the edit.
    for (const [source, edit] of this.edits) {
      if (edit.base !== this.serializeBaseline(source)) this.edits.delete(source);
    }
    this.writeEdits();
  }

  serializeBaseline(source) {
    const row = this.baseline.get(source);
    return row?.rating || row?.comment ? JSON.stringify([row.rating, row.comment, row.fingerprint]) : "";
  }

  readEdits() {
    this.edits = new Map(JSON.parse(localStorage.getItem(this.key) ?? "[]"));
  }

  writeEdits() {
    localStorage.setItem(this.key, JSON.stringify([...this.edits]));
  }

  getRow(source) {
    return this.edits.get(source) ?? this.baseline.get(source) ?? { rating: null, comment: "" };
  }

  /** Return pass, fail, unrated or lapsed. */
  getState(scan) {
    const { rating, fingerprint } = this.getRow(scan.source);
    return !rating ? "unrated" : fingerprint === scan.fingerprint ? rating : "lapsed";
  }

  /** Apply `changes`, a list of [source, fields], without losing the edits of another tab. */
  updateRows(changes) {
    this.readEdits();
    for (const [source, fields] of changes) {
      const base = this.serializeBaseline(source);
      this.edits.set(source, { ...this.getRow(source), ...fields, base, isSaved: false });
    }
    this.writeEdits();
  }

  countUnsavedEdits() {
    return [...this.edits.values()].filter((edit) => !edit.isSaved).length;
  }

  /** Return the file's text, with a row for every scan, and mark the edits as saved. */
  exportTable() {
    this.readEdits();
    const sources = new Set([...this.scans.keys(), ...this.baseline.keys(), ...this.edits.keys()]);
    const rows = [...sources].sort().map((source) => {
      const { rating, comment, fingerprint } = this.getRow(source);
      return [source, rating, comment, rating ? fingerprint : this.scans.get(source)?.fingerprint];
    });
    for (const edit of this.edits.values()) edit.isSaved = true;
    this.writeEdits();
    const lines = [RatingStore.COLUMNS, ...rows].map((row) => `${row.map(formatCell).join("\t")}\n`);
    return lines.join("");
  }

  /** Add the rated rows of `text` and return their count, or throw and change nothing. */
  importTable(text) {
    const table = parseTable(text);
    const headerIndex = table.findIndex((cells) => cells.some((cell) => /^source$/i.test(cell)));
    const header = (table[headerIndex] ?? []).map((cell) => cell.toLowerCase());
    if (!header.includes("rating")) throw new Error("has no columns source and rating. Save it as tab-separated UTF-8.");
    const sourcesByKey = new Map([...this.scans.keys()].map((source) => [getFileKey(source), source]));
    const changes = [];
    for (const cells of table.slice(headerIndex + 1)) {
      const [name, value, comment, stated] = RatingStore.COLUMNS.map((column) => cells[header.indexOf(column)] ?? "");
      const rating = /^(|#?n\/?a|nan|null|none|unknown|[-?])$/i.test(value) ? null : value.toLowerCase();
      if (!name || !(rating || comment)) continue;
      if (rating && !["pass", "fail"].includes(rating)) throw new Error(`rates ${name} '${value}'. Write pass, fail or n/a.`);
      const source = this.scans.has(name) ? name : (sourcesByKey.get(getFileKey(name)) ?? name);
      const known = this.baseline.get(source);
      const isKnown = known?.rating === rating && known.comment === comment;
      const fingerprint = stated.toLowerCase() || (isKnown ? known : this.scans.get(source))?.fingerprint;
      changes.push([source, rating ? { rating, comment, fingerprint } : { comment }]);
    }
    this.updateRows(changes);
    return changes.length;
  }
}

function getFileKey(name) {
  return name.split(/[\\/]/).at(-1).split(".")[0].toLowerCase();
}

/** Return `value` as a cell that a spreadsheet neither splits nor evaluates. */
function formatCell(value) {
  const text = (value || "n/a").replace(/^[=+@-]/, "'$&");
  return text.includes('"') ? `"${text.replaceAll('"', '""')}"` : text;
}

function normalizeSpace(text) {
  return text.trim().replace(/\s+/g, " ");
}

/** Return the rows of the tab-separated `text`, in which cells may be quoted. */
function parseTable(text) {
  const rows = [[]];
  for (const [, quoted, plain, separator] of text.matchAll(/(?:"((?:[^"]|"")*)"|([^\t\r\n]*))(\t|\r\n?|\n|$)/g)) {
    const cell = normalizeSpace(quoted?.replaceAll('""', '"') ?? plain);
    rows.at(-1).push(cell.toLowerCase() === "n/a" ? "" : cell);
    if (separator !== "\t") rows.push([]);
  }
  return rows;
}

