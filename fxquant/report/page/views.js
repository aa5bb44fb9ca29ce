// The graph and the table: two views of the same ops, for `show`.

const GUTTER = 44, INDENT = 12, LETTER = 7.3;  // pixels
const NEAREST_INPUTS = 2, NEAR = 12;  // lines

function graphView(root, kept) {
  const lines = linesOf(root, kept), places = new Map();
  const isOpen = node => Boolean(kept || node.isOpen);
  const leftOf = line => GUTTER + INDENT * line.depth;
  lines.forEach(({node}, index) => {
    if (!node.children) places.set(node, index);
    else if (!isOpen(node)) for (const op of node.ops) places.set(op, index);
  });
  const edges = new Map();
  for (const [op, to] of places) {
    for (const from of op.sources.map(source => places.get(source))) {
      if (from !== undefined && from !== to) edges.set(to, (edges.get(to) ?? new Set()).add(from));
    }
  }
  const widthOf = line => leftOf(line) + LETTER * line.node.label.length + 110;
  setFrame("graph", "tree", `${lines.reduce((most, line) => Math.max(most, widthOf(line)), 0)}px`);

  // All edges would merge into one band. So each line gets its nearest, and the selected one all.
  function decorate(first, end) {
    const svg = add(rows, "svg", {width: "100%", height: (end - first) * ROW, "aria-hidden": true});
    svg.style.top = `${first * ROW}px`;
    const selected = lineOf(state.selected);
    const pairs = [...edges].flatMap(([to, sources]) => [...sources].sort((a, b) => b - a).map((from, rank) => {
      const isChosen = from === selected || to === selected, span = Math.abs(to - from);
      return {from, to, span, isChosen, isDrawn: isChosen || (rank < NEAREST_INPUTS && span <= NEAR)};
    }));
    for (const {from, to, span, isChosen} of pairs.filter(each => each.isDrawn).sort((a, b) => a.isChosen - b.isChosen)) {
      if (Math.max(from, to) < first || Math.min(from, to) >= end) continue;
      const [y1, y2] = [from, to].map(index => (index - first + 0.57) * ROW);
      const [x1, x2] = [from, to].map(index => leftOf(lines[index]));
      const x = span === 1 ? Math.min(x1, x2) - 8 : Math.max(2, GUTTER - 8 - 9 * Math.log2(span));
      const d = `M${x1} ${y1 + 3}H${x + 5}Q${x} ${y1 + 3} ${x} ${y1 + 8}V${y2 - 8}Q${x} ${y2 - 3} ${x + 5} ${y2 - 3}H${x2}`;
      add(svg, "path", {class: isChosen ? "edge chosen" : "edge", d});
    }
  }

  function draw(row, {node, depth}, index) {
    row.style.left = `${leftOf({depth})}px`;
    row.setAttribute("role", "treeitem");
    row.setAttribute("aria-level", depth + 1);
    const arrow = node.children ? (isOpen(node) ? "▾ " : "▸ ") : "";
    add(row, "span", {class: "name"}, arrow + (node.label || "(the model)"));
    const damage = (harm(node.decibels) || node.noise) && decibels(node.decibels);
    if (node.children) {
      row.setAttribute("aria-expanded", isOpen(node));
      if (isOpen(node)) row.classList.remove("noisy", "ruined");
      const size = [node.repeats && `×${node.repeats}`, countOf(node.ops)];
      add(row, "span", {class: "kind"}, [damage, ...size].filter(Boolean).join(" · "));
      const mix = add(row, "span", {class: "mix"});
      STATUSES.forEach((status, i) => add(mix, "i", {class: status}).style.flexGrow = node.counts[i]);
    } else {
      row.classList.toggle("joined", node.group !== undefined && node.group === lines[index - 1]?.node.group);
      add(row, "span", {class: "kind"}, [damage, node.tag, node.op].filter(Boolean).join(" · "));
    }
  }
  return {lines, draw, decorate};
}

const values = op => op.shape?.reduce((a, b) => a * b, 1);
// Each has its `text`, and may have a `key` to sort by. The first click puts the costliest on top.
const COLUMNS = [
  {title: "#", text: op => whole(op.index + 1), key: op => op.index, isNumber: true},
  {title: "name", text: op => op.name},
  {title: "SQNR", text: op => op.noise && decibels(op.decibels), key: op => op.decibels, isNumber: true},
  {title: "op", text: op => op.op},
  {title: "status", text: op => op.status},
  {title: "format", text: op => op.tag},
  {title: "MACs", text: op => whole(op.macs || null), key: op => -op.macs || undefined, isNumber: true},
  {title: "values", text: op => whole(values(op)), key: op => -values(op) || undefined, isNumber: true},
  {title: "reason", text: op => op.reason, key: op => op.rank},
  {title: "source", text: op => op.source},
].filter((column, index) => !index || ops.some(column.text));
const alphabet = new Intl.Collator("en", {numeric: true});

function sorted(members) {
  const column = COLUMNS[state.column], keyOf = column.key ?? column.text;
  const compare = column.key ? (a, b) => (a > b) - (a < b) : alphabet.compare;
  const sign = state.isReversed ? -1 : 1, isBlank = op => keyOf(op) === undefined;
  const filled = members.filter(op => !isBlank(op)).sort((a, b) => sign * compare(keyOf(a), keyOf(b)));
  return filled.concat(members.filter(isBlank));
}

function tableView(members) {
  for (const column of COLUMNS) {
    column.width ??= ops.reduce((most, op) => Math.max(most, column.text(op)?.length ?? 0), column.title.length + 2);
  }
  setFrame("table", "grid", `calc(${COLUMNS.reduce((sum, each) => sum + each.width, 0)}ch + ${10 * COLUMNS.length + 16}px)`);
  const sized = (cell, column) => {
    cell.style.width = `${column.width}ch`;
    cell.classList.toggle("number", Boolean(column.isNumber));
  };
  COLUMNS.forEach((column, index) => {
    const button = byId("columns").children[index] ?? addButton(byId("columns"), "", "", () => sortBy(index));
    button.textContent = column.title + (index !== state.column ? "" : state.isReversed ? " ▴" : " ▾");
    sized(button, column);
  });
  function draw(row, {node}) {
    row.setAttribute("role", "row");
    for (const column of COLUMNS) sized(add(row, "span", {role: "gridcell"}, column.text(node) ?? ""), column);
  }
  return {lines: sorted(members).map(node => ({node})), draw};
}

function setFrame(name, role, leastWidth) {
  canvas.className = name;
  canvas.setAttribute("role", role);
  byId("columns").hidden = name !== "table";
  rows.style.minWidth = byId("columns").style.minWidth = leastWidth;
}
