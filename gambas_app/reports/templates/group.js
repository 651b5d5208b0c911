const groupNames = [...new Set(GROWTH.groups)].sort();
const groupColors = new Map(groupNames.map((name, index) => [name, getGroupColor(index)]));
const structures = document.getElementById("structure-charts");
let selectedGroup = null;

function drawStudy() {
  const indices = [...GROWTH.groups.keys()].filter((index) => [null, GROWTH.groups[index]].includes(selectedGroup));
  const getColor = (index) => groupColors.get(GROWTH.groups[index]);
  drawCharts(document.getElementById("charts"), GROWTH, true, indices, getColor, LINK_PREFIX);
  if (structures.parentElement.open) drawCharts(structures, GROWTH, false, indices, getColor, LINK_PREFIX);
  document.getElementById("groups").replaceChildren(...(groupNames.length > 1 ? groupNames.map(createGroupButton) : []));
}

function createGroupButton(name) {
  const key = createElement("span", { class: "key", style: `background: ${groupColors.get(name)}` });
  const button = createElement("button", { "aria-pressed": name === selectedGroup }, key, name);
  button.onclick = () => {
    selectedGroup = name === selectedGroup ? null : name;
    drawStudy();
  };
  return button;
}

structures.parentElement.ontoggle = drawStudy;
drawStudy();
