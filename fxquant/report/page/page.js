// What the user has chosen, and the keys and clicks that change it. All views follow from this.

const controls = byId("controls"), filter = byId("filter"), root = treeOf(ops);
const state = {selected: null, reason: null, column: 0, isReversed: false};
const statusBoxes = [...controls.elements.status];
let matches = ops;

function matching() {
  const words = filter.value.toLowerCase().split(/[\s*]+/).filter(Boolean);
  const statuses = statusBoxes.filter(box => box.checked).map(box => box.value);
  return ops.filter(op => {
    op.words ??= [op.name, op.op, op.status, op.pattern, op.reason, op.source, op.tag].join(" ").toLowerCase();
    const hasReason = state.reason === null || op.rank === state.reason;
    return hasReason && statuses.includes(op.status) && words.every(word => op.words.includes(word));
  });
}

function update() {
  matches = matching();
  const isNarrowed = matches.length < ops.length, isTable = controls.elements.view.value === "table";
  const kept = new Set(matches);
  if (state.selected && !(state.selected.ops ?? [state.selected]).some(op => kept.has(op))) state.selected = null;
  if (state.selected) reveal(state.selected);
  byId("reason").hidden = state.reason === null;
  byId("reason").textContent = `✕ ${report.reasons[state.reason]?.[0]}`;
  show(isTable ? tableView(matches) : graphView(root, isNarrowed ? kept : null));
  if (isTable) matches = shown.lines.map(line => line.node);
  select(state.selected);
}

function select(node) {
  state.selected = node;
  const place = matches.indexOf(node), isNarrowed = matches.length < ops.length;
  const count = `${isNarrowed ? `${whole(matches.length)} of ` : ""}${countOf(ops)}`;
  byId("count").textContent = isNarrowed && place >= 0 ? `${count}, at ${whole(place + 1)}` : count;
  showDetails(node);
  scrollToLine(lineOf(node));
}

// A filter keeps the way to its matches open.
const canFold = node => node.children && matches.length === ops.length;

function activate(node) {
  state.selected = node;
  if (!canFold(node)) return select(node);
  node.isOpen = !node.isOpen;
  update();
}

function change(settings, view = controls.elements.view.value) {
  filter.value = "";
  for (const box of statusBoxes) box.checked = true;
  controls.elements.view.value = view;
  Object.assign(state, {reason: null}, settings);
  canvas.scrollTop = 0;
  update();
  canvas.focus({preventScroll: true});
  bringIntoView();
}

// Where the panes are stacked, the details would else cover the selected line.
const bringIntoView = () => canvas.parentNode.scrollIntoView({block: "nearest"});

const goTo = op => change({selected: op});
const listReason = reason => change({reason, selected: ops.find(op => op.rank === reason)}, "table");
const noiseColumn = () => Math.max(0, COLUMNS.findIndex(column => column.title === "SQNR"));
const listByNoise = () => change({selected: null, column: noiseColumn(), isReversed: false}, "table");

function sortBy(column) {
  Object.assign(state, {column, isReversed: column === state.column && !state.isReversed});
  update();
  canvas.scrollTop = 0;
}

controls.onsubmit = event => event.preventDefault();
controls.oninput = ({target}) => {
  const text = filter.value.trim().toLowerCase();
  if (target === filter && text) {
    const found = matching(), fits = test => found.find(op => test(op.name.toLowerCase()));
    state.selected = fits(name => name === text) ?? fits(name => name.includes(text)) ?? found[0];
  }
  update();
  bringIntoView();
};
byId("reason").onclick = () => change({});

filter.onkeydown = event => {
  const step = {Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1}[event.key];
  if (!step || !matches.length || event.isComposing) return;
  event.preventDefault();
  const place = matches.indexOf(state.selected);
  state.selected = matches.at(place < 0 ? Math.min(step, 0) : (place + step) % matches.length);
  update();
};

canvas.onkeydown = event => {
  if (event.target !== canvas || event.altKey || event.ctrlKey || event.metaKey) return;
  const place = lineOf(state.selected), node = state.selected, last = shown.lines.length - 1;
  const page = Math.floor(canvas.clientHeight / ROW) - 1, isGraph = canvas.className === "graph";
  const moves = {ArrowDown: place + 1, ArrowUp: place - 1, PageDown: place + page, PageUp: place - page, Home: 0, End: last};
  if (event.key in moves && last >= 0) select(shown.lines[Math.max(0, Math.min(last, moves[event.key]))].node);
  else if (!isGraph || !node) return;
  else if (["Enter", " "].includes(event.key)) activate(node);
  else if (event.key === "ArrowRight" && canFold(node) && !node.isOpen) activate(node);
  else if (event.key === "ArrowLeft" && canFold(node) && node.isOpen) activate(node);
  else if (event.key === "ArrowLeft" && node.parent !== root) select(node.parent);
  else return;
  event.preventDefault();
  bringIntoView();
};

document.onkeydown = event => {
  if (event.key !== "/" || event.target === filter) return;
  event.preventDefault();
  filter.focus();
};
rows.addEventListener("click", bringIntoView);
canvas.onscroll = window.onresize = drawRows;

// The browser restores no control by itself, so that they cannot disagree with the view.
window.onpagehide = () => history.replaceState({
  ...state,
  selected: (state.selected?.ops?.[0] ?? state.selected)?.index,
  words: filter.value,
  view: controls.elements.view.value,
  statuses: statusBoxes.map(box => box.checked),
}, "");

function restore({words, view, statuses, selected, ...rest}) {
  [filter.value, controls.elements.view.value] = [words, view];
  statusBoxes.forEach((box, index) => box.checked = statuses[index]);
  Object.assign(state, rest, {selected: ops[selected]});
}

showOverview();
showDetails(null);
openToFit(root, Math.max(20, Math.floor(canvas.clientHeight / ROW)));
if (harm(root.decibels)) state.selected = ops.find(op => op.decibels === root.decibels);
// A reload may show a newer report, which the indices no longer fit.
if (history.state && performance.getEntriesByType("navigation")[0]?.type === "back_forward") restore(history.state);
update();
