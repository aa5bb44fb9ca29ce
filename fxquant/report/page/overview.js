// The panes of text: the damage, the summary, the reasons, and the details of what is selected.

const WORST_SHOWN = 5, MOST_LINKS = 6;

function fillList(list, pairs) {
  list.replaceChildren();
  for (const [label, value, className = ""] of pairs.filter(([, value]) => value?.length)) {
    add(list, "dt", {class: className}, label);
    const cell = add(list, "dd", {class: className}, Array.isArray(value) ? null : value);
    if (!Array.isArray(value)) continue;
    for (const op of value.slice(0, MOST_LINKS)) addButton(cell, "link", op.name, () => goTo(op));
    if (value.length > MOST_LINKS) cell.append(` and ${value.length - MOST_LINKS} more`);
  }
}

function showDamage({output_db: output, layers}) {
  const section = byId("comparison"), level = harm(output ?? -Infinity);
  const verdict = {ruined: "quantization ruins it", noisy: "check your metric"}[level] ?? "no sign of a collapse";
  section.hidden = false;
  add(section, "p", {id: "verdict", class: level ?? "quantized"}, `Output SQNR ${decibels(output)}: ${verdict}`);
  if (layers.length) add(section, "p", {class: "faint"}, "The noisiest layers, each quantized alone:");
  const worst = layers.map(layer => [layer.alone_db ?? -Infinity, layer]).sort(([a], [b]) => (a > b) - (a < b));
  for (const [db, layer] of worst.slice(0, WORST_SHOWN)) {
    const button = addButton(section, "damage", null, () => layer.op && goTo(layer.op));
    add(button, "span", {class: layer.op ? "link" : ""}, layer.name || "(the model)");
    add(button, "span", {}, decibels(db));
    add(button, "i", {class: harm(db) ?? ""}).style.width = `${Math.min(100, Math.max(1, (50 - db) * 2))}%`;
  }
  if (layers.length > WORST_SHOWN) addButton(section, "link", `All ${whole(layers.length)} layers`, listByNoise);
}

function showTable({title, verdict, header, rows}) {
  const section = add(byId("tables"), "section");
  add(section, "h2", {}, title);
  add(section, "p", {}, verdict);
  const table = add(section, "table");
  (rows.length ? [header, ...rows] : []).forEach((cells, index) => {
    const row = add(table, "tr");
    for (const text of cells) {
      const cell = add(row, index ? "td" : "th", {class: text.length < 12 ? "short" : ""});
      if (index && opNamed.has(text) && cell === row.firstChild) addButton(cell, "link", text, () => goTo(opNamed.get(text)));
      else cell.textContent = text;
    }
  });
}

function showOverview() {
  document.title = byId("title").textContent = report.title;
  byId("headline").textContent = report.lines.slice(0, 2).map(line => line.join(": ")).join(". ");
  fillList(byId("summary"), report.lines);
  if (report.comparison) showDamage(report.comparison);
  report.tables.forEach(showTable);
  if (report.reasons.length) add(byId("reasons"), "h2", {}, "Why ops stay in float, costliest first");
  report.reasons.forEach(([reason, kinds, cost, advice], rank) => {
    const entry = add(byId("reasons"), "div");
    addButton(entry, "link", kinds, () => listReason(rank));
    add(entry, "p", {}, reason);
    add(entry, "p", {class: "faint"}, [cost && `${cost}.`, advice].filter(Boolean).join(" "));
  });
}

function showDetails(node) {
  byId("selected").textContent = node ? node.name || "(the model)" : "Select an op for its details";
  if (!node) return fillList(byId("details"), []);
  const members = node.ops ?? [node], {noise} = node;
  const total = field => whole(members.reduce((sum, op) => sum + (op[field] ?? 0), 0) || null);
  const counts = node.counts && STATUSES.map((status, i) => `${whole(node.counts[i])} ${status}`);
  fillList(byId("details"), [
    ["SQNR", noise && `${decibels(noise.alone_db)} alone, ${decibels(noise.accumulated_db)} accumulated`],
    ["Worst layer", node.children && node.decibels !== undefined && [members.find(op => op.decibels === node.decibels)]],
    ["Input clipped", noise && noise.clipped !== null && percent(noise.clipped)],
    ["Op", node.op && `${node.op}, ${node.status}${node.ran === false ? ", not run by the example" : ""}`],
    ["Ops", counts?.join(", ")],
    ["Source", node.source],
    ["Reason", node.reason, "wide"],
    ["What to do", node.advice, "wide"],
    ["Format", node.format],
    ["Fused as", node.pattern],
    ["Shape", node.shape?.join(" × ")],
    ["MACs", total("macs")],
    ["Weights", !node.children && total("weight_count")],
    ["Values converted", total("boundary_elements")],
    ["Reads", node.sources, "wide"],
    ["Read by", node.readers, "wide"],
  ]);
}
