// The report's data, and the helpers that turn it into elements. Names are set as text alone.

const byId = id => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const ops = report.ops;
const opNamed = new Map(ops.map(op => [op.name, op]));
const STATUSES = ["quantized", "passthrough", "float"];
// The SQNR of one layer alone below which it is marked. Healthy int8 layers have some 40 dB.
const RUINED_DB = 14, NOISY_DB = 25;

ops.forEach((op, index) => Object.assign(op, {index, readers: []}));
for (const op of ops) {
  op.sources = op.inputs.map(name => opNamed.get(name)).filter(Boolean);
  for (const source of op.sources) source.readers.push(op);
}
for (const layer of report.comparison?.layers ?? []) {
  layer.op = opNamed.get(layer.name) ?? opNamed.get(`${layer.name}.direct`);
  if (layer.op) Object.assign(layer.op, {noise: layer, decibels: layer.alone_db ?? -Infinity});
}

function add(parent, tag, attributes = {}, text = null) {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== null) element.textContent = text;
  return parent.appendChild(element);
}

function addButton(parent, className, text, onclick) {
  return Object.assign(add(parent, "button", {type: "button", class: className}, text), {onclick});
}

const whole = number => number?.toLocaleString("en");
const countOf = ops => `${whole(ops.length)} op${ops.length === 1 ? "" : "s"}`;
const decibels = number => Number.isFinite(number) ? `${number.toFixed(1)} dB` : "not finite";
const harm = db => db === undefined || db >= NOISY_DB ? null : db >= RUINED_DB ? "noisy" : "ruined";

function percent(share) {
  if (share > 0 && share < 1e-4) return "<0.01%";
  return `${(Math.floor(share * 1e4 + 1e-9) / 100).toFixed(2)}%`;
}
