const CHART = { width: 340, height: 230, left: 44, right: 332, top: 8, bottom: 196 };
// The Okabe-Ito palette, then hues that are a golden angle apart.
const GROUP_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222"];
const getGroupColor = (index) => GROUP_COLORS[index] ?? `hsl(${index * 137.5} 60% ${35 + 10 * (index % 3)}%)`;

/** Return a function that maps `values` between `start` and `end`, with round `ticks`. */
function createScale(values, start, end) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const margin = 0.05 * (max - min) || 0.1 * Math.abs(max) || 1;
  const [low, span] = [min - margin, max - min + 2 * margin];
  const unit = 10 ** Math.floor(Math.log10(span / 6));
  const step = unit * [1, 2, 5, 10].find((factor) => span / (factor * unit) <= 6.001);
  const scale = (value) => (start + ((value - low) / span) * (end - start)).toFixed(1);
  scale.ticks = [];
  for (let count = Math.ceil(low / step); count * step <= low + span; count++) {
    scale.ticks.push(Number((count * step).toPrecision(6)));
  }
  return scale;
}

/** Return the chart of `region`, with the sessions of `data` at `indices`, coloured by `getColor`. */
function createChart(data, region, indices, getColor, linkPrefix) {
  indices = indices.filter((index) => region.volumes[index] !== null);
  const { ages, centiles } = region.curve ?? { ages: [], centiles: [] };
  const x = createScale([...ages, ...indices.map((index) => data.ages[index])], CHART.left, CHART.right);
  const y = createScale([...centiles.flat(), ...indices.map((index) => region.volumes[index])], CHART.bottom, CHART.top);
  const svg = createElement("svg:svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img", "aria-label": `${region.name} against age` });
  const addShape = (tag, attributes, ...children) => svg.appendChild(createElement(`svg:${tag}`, attributes, ...children));
  for (const tick of y.ticks) {
    addShape("path", { class: "grid", d: `M${CHART.left} ${y(tick)}H${CHART.right}` });
    addShape("text", { x: CHART.left - 4, y: y(tick), dy: 4, "text-anchor": "end" }, tick);
  }
  for (const tick of x.ticks) addShape("text", { x: x(tick), y: CHART.bottom + 14 }, tick);
  addShape("text", { x: (CHART.left + CHART.right) / 2, y: CHART.height - 4 }, "Age (months)");

  const curves = centiles.map((volumes) => volumes.map((volume, index) => `${x(ages[index])},${y(volume)}`));
  for (const rank of region.curve ? [0, 1] : []) {
    addShape("polygon", { class: "band", points: [...curves[rank], ...curves.at(-1 - rank).toReversed()].join(" ") });
  }
  const isDense = indices.length > 150;
  const getPoint = (index) => [x(data.ages[index]), y(region.volumes[index])];
  for (const visits of Map.groupBy(indices, (index) => data.subjects[index]).values()) {
    if (visits.length > 1) {
      addShape("polyline", { class: "visits", points: visits.map(getPoint).join(" "), stroke: getColor(visits[0]), "stroke-opacity": isDense ? 0.25 : 0.7 });
    }
  }
  for (const index of indices) {
    const [cx, cy] = getPoint(index);
    addShape("circle", { cx, cy, r: isDense ? 1.8 : 3.2, fill: getColor(index), "data-index": index });
  }
  for (const rank of region.curve ? [0, 2, 4] : []) {
    addShape("polyline", { class: rank === 2 ? "median" : "centile", points: curves[rank].join(" ") });
  }

  svg.onpointerover = ({ target }) => {
    const { index } = target.dataset;
    if (!index || target.firstChild) return;
    const zScore = region.zScores[index] === null ? "" : `, z = ${region.zScores[index]}`;
    const text = `${data.subjects[index]} (${data.groups[index]}), ${data.ages[index].toFixed(1)} months: ${region.volumes[index].toFixed(1)} ml${zScore}`;
    target.append(createElement("svg:title", {}, text));
  };
  svg.onclick = ({ target }) => {
    const { index } = target.dataset;
    if (index) location.href = getReportUrl(linkPrefix, data.subjects[index], data.sources[index]);
  };
  return createElement("figure", {}, createElement("figcaption", {}, `${region.name} (ml)`), svg);
}

/** Fill `container` with a chart for each region of `data` whose `isHeadline` is as given. */
function drawCharts(container, data, isHeadline, indices, getColor, linkPrefix = "") {
  const regions = data.regions.filter(
    (region) => region.isHeadline === isHeadline && indices.some((index) => region.volumes[index] !== null),
  );
  container.replaceChildren(...regions.map((region) => createChart(data, region, indices, getColor, linkPrefix)));
  return regions;
}

