// A scrolling list that has elements only for the lines in sight, so its length costs nothing.

const ROW = 28, SPARE_ROWS = 30;
const canvas = byId("canvas"), rows = byId("rows");
let shown = {lines: [], draw() {}};

// A view has `lines`, and can `draw` one into its element. It may `decorate` a range of them.
function show(view) {
  shown = view;
  rows.style.height = `${view.lines.length * ROW + 4}px`;
  drawRows();
}

function drawRows() {
  const first = Math.max(0, Math.floor(canvas.scrollTop / ROW) - SPARE_ROWS);
  const end = Math.min(shown.lines.length, first + Math.ceil(canvas.clientHeight / ROW) + 2 * SPARE_ROWS);
  rows.replaceChildren();
  canvas.removeAttribute("aria-activedescendant");
  shown.decorate?.(first, end);
  for (let index = first; index < end; index++) {
    const {node} = shown.lines[index], isSelected = node === state.selected;
    const kind = node.children ? "module" : `op ${node.status}`;
    const classes = ["row", kind, harm(node.decibels), isSelected && "selected"].filter(Boolean);
    const row = add(rows, "div", {id: `row-${index}`, class: classes.join(" "), "aria-selected": isSelected});
    row.style.top = `${index * ROW}px`;
    row.onclick = () => activate(node);
    shown.draw(row, shown.lines[index], index);
    if (isSelected) canvas.setAttribute("aria-activedescendant", row.id);
  }
}

const lineOf = node => shown.lines.findIndex(line => line.node === node);

function scrollToLine(index) {
  const top = index * ROW, room = canvas.clientHeight - byId("columns").offsetHeight - ROW;
  const isFar = Math.abs(top - canvas.scrollTop - room / 2) > room / 2 + 2 * ROW;
  const nearest = Math.min(top, Math.max(canvas.scrollTop, top - room + 4));
  if (index >= 0) canvas.scrollTop = isFar ? top - room / 2 : nearest;
  drawRows();
}
