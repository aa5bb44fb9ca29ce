// Folds the ops into a tree of modules, by their names and in the order in which they run.
// A node is an op, or has `children`, the `ops` under it, and whether it `isOpen`.

const FEWEST_REPEATS = 3;

function runsOf(items, keyOf) {
  const runs = [];
  let last = null;
  for (const item of items) {
    const key = keyOf(item);
    if (key !== null && key === last) runs.at(-1).push(item);
    else runs.push([item]);
    last = key;
  }
  return runs;
}

function branch(label, name, children) {
  const node = {label, name, children, ops: children.flatMap(child => child.ops ?? child), isOpen: false};
  for (const child of children) child.parent = node;
  const measured = node.ops.filter(op => op.noise).map(op => op.decibels);
  if (measured.length) node.decibels = measured.reduce((a, b) => Math.min(a, b));
  node.counts = STATUSES.map(status => node.ops.filter(op => op.status === status).length);
  return node;
}

function nodesOf(members, depth) {
  const moduleOf = op => op.path[depth] ?? null;
  const nodes = runsOf(members, moduleOf).map(run => {
    const {path} = run[0];
    // A layer's own op lies among the others of its module, under the same name.
    const own = path.slice(Math.min(depth, path.length - 1));
    if (run.length === 1) return Object.assign(run[0], {label: own.join(".")});
    let end = depth + 1;  // a module with a single child shares its line
    while (run.every(op => op.path.length > end && op.path[end] === path[end])) end++;
    return branch(path.slice(depth, end).join("."), path.slice(0, end).join("."), nodesOf(run, end));
  });
  const kindOf = node => node.label.replace(/\d+/g, "*") + (node.children ? "" : ` ${node.op}`);
  const runs = runsOf(nodes, kindOf);
  return runs.flatMap(run => {
    if (run.length < FEWEST_REPEATS || (runs.length === 1 && run.length < 10)) return run;
    const [first, last] = [run[0], run.at(-1)];
    const series = branch(`${first.label} … ${last.label}`, `${first.name} … ${last.name}`, run);
    return Object.assign(series, {repeats: run.length});
  });
}

function treeOf(ops) {
  for (const op of ops) op.path = op.name.split(".");
  return Object.assign(branch("", "", nodesOf(ops, 0)), {isOpen: true});
}

// Opens level after level, for as long as the whole still fits.
function openToFit(root, room) {
  let lines = root.children.length, level = root.children;
  while ((level = level.filter(node => node.children)).length) {
    lines += level.reduce((sum, node) => sum + node.children.length, 0);
    if (lines > room) return;
    for (const node of level) node.isOpen = true;
    level = level.flatMap(node => node.children);
  }
}

function reveal(node) {
  for (let each = node.parent; each; each = each.parent) each.isOpen = true;
}

// The lines of the graph, each with its depth. With `kept`, only the way to those ops is shown.
function linesOf(node, kept, depth = 0, lines = []) {
  for (const child of node.children) {
    if (kept && !(child.ops ?? [child]).some(op => kept.has(op))) continue;
    lines.push({node: child, depth});
    if (child.children && (kept || child.isOpen)) linesOf(child, kept, depth + 1, lines);
  }
  return lines;
}
