// Making elements and spelling numbers. Strings only ever become text nodes, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const byId = (id) => document.getElementById(id);

function decoded(address) {
  try {
    return decodeURIComponent(address);
  } catch {
    return address;
  }
}

// Python prints "inf" and "nan"; results.json spells them "Infinity" and "NaN".
const toNumber = (value) => Number(String(value).replace("inf", "Infinity"));

function number(value, digits = 3) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e4)) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 2).replace("e+", "e");
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function share(used) {
  if (!Number.isFinite(used)) return number(used);
  if (used <= 1) return `${Math.round(used * 100)}%`;
  return `${used < 1e15 ? COMPACT.format(used) : number(used, 2)}×`;
}

const severity = (used) => (Number.isNaN(used) ? Infinity : used);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const largest = (values, least = 0) => values.reduce((a, b) => Math.max(a, b), least);
