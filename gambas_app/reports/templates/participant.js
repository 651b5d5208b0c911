const VIEW_NAMES = ["sagittal", "coronal", "axial"];

/** Return one view of `mosaic`, whose sagittal view is square and whose other two are equally wide. */
function cropView(mosaic, viewIndex) {
  const { naturalWidth: total, naturalHeight: height } = mosaic;
  const width = viewIndex ? (total - height) / 2 : height;
  const left = viewIndex && height + (viewIndex - 1) * width;
  const image = mosaic.cloneNode();
  image.style = `width: ${(100 * total) / width}%; translate: ${(-100 * left) / total}% 0`;
  return createElement("div", { class: "crop", style: `aspect-ratio: ${width / height}`, "data-width": width }, image);
}

function setUpComparison(container) {
  const [before, after] = container.querySelectorAll("img");
  const createView = (name, viewIndex) => {
    const wipe = createElement("div", { class: "wipe", style: "--at: 50%" }, cropView(before, viewIndex), cropView(after, viewIndex));
    const slider = createElement("input", { type: "range", "aria-label": `Where the enhanced ${name} view begins` });
    slider.oninput = () => wipe.style.setProperty("--at", `${slider.value}%`);
    return createElement("div", { style: `flex: ${wipe.firstChild.dataset.width}` }, wipe, slider);
  };
  container.replaceChildren(...VIEW_NAMES.map(createView));
  return after;
}

function setUpStack(figure) {
  const [frame, slider, output] = [".crop", "input", "output"].map((selector) => figure.querySelector(selector));
  const count = Number(slider.max);
  const rowCount = Math.ceil(count / STACK_COLUMN_COUNT);
  const { naturalWidth, naturalHeight } = frame.firstElementChild;
  const aspectRatio = naturalWidth / STACK_COLUMN_COUNT / (naturalHeight / rowCount);
  frame.style.aspectRatio = figure.style.flexGrow = aspectRatio;
  slider.oninput = () => {
    const [row, column] = [Math.floor((slider.value - 1) / STACK_COLUMN_COUNT), (slider.value - 1) % STACK_COLUMN_COUNT];
    for (const image of frame.querySelectorAll("img")) {
      image.style.width = `${100 * STACK_COLUMN_COUNT}%`;
      image.style.translate = `${(-100 * column) / STACK_COLUMN_COUNT}% ${(-100 * row) / rowCount}%`;
    }
    output.value = `${slider.value} of ${count}`;
  };
  frame.onclick = () => slider.focus();
  frame.onwheel = (event) => {
    if (document.activeElement !== slider) return; // until the stack is clicked, the page scrolls
    event.preventDefault();
    slider.valueAsNumber -= Math.sign(event.deltaY);
    slider.oninput();
  };
  slider.oninput();
}

function drawChildGrowth(data) {
  const indices = [...data.subjects.keys()].filter((index) => data.subjects[index] === SUBJECT);
  const regions = drawCharts(document.getElementById("charts"), data, true, indices, () => GROUP_COLORS[1]);
  for (const cell of document.querySelectorAll("#visits [data-region]")) {
    const region = regions.find(({ name }) => name === cell.dataset.region);
    const index = indices.find((each) => data.sources[each] === cell.dataset.source);
    // A scan that was processed again has no z-score until the group level has run again.
    if (Math.abs(region?.volumes[index] - cell.dataset.volume) < 0.01 && region.zScores[index] !== null) {
      cell.append(createElement("small", {}, `z = ${region.zScores[index].toFixed(1)}`));
    }
  }
  document.getElementById("chart-note").textContent = !regions.length
    ? "The last group run used no volumes of this child."
    : regions.some((region) => region.curve)
      ? "The visits that the last group run used, on the study’s median and its 5th, 25th, 75th and 95th centiles."
      : "The visits that the last group run used. The study has too few children or ages for a curve.";
}

window.onload = () => {
  const enhanced = [...document.querySelectorAll(".comparison")].map(setUpComparison);
  for (const cell of document.querySelectorAll("[data-scan-index]")) cell.prepend(cropView(enhanced[cell.dataset.scanIndex], 2));
  document.querySelectorAll(".stack").forEach(setUpStack);
  for (const slider of document.querySelectorAll(".opacity")) {
    slider.oninput = () => slider.closest("section").style.setProperty("--label-opacity", slider.value / 100);
  }
  if (enhanced.length && typeof GROWTH !== "undefined") drawChildGrowth(GROWTH);
  document.getElementById(decodeURIComponent(location.hash.slice(1)))?.scrollIntoView();
};
