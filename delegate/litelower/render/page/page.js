"use strict";
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const viewport = one("#viewport"), graph = one("#graph"), size = graph.viewBox.baseVal;
const rows = all("tbody tr"), chips = all("button[data-kind]"), toggles = all("button[aria-pressed]");
const rowOf = new Map(rows.map((row) => [row.dataset.node, row]));
const operators = new Set(rows.map((row) => row.dataset.op.toLowerCase()));
const isPressed = (button) => button?.getAttribute("aria-pressed") === "true";
const READABLE_SCALE = 0.8, LARGEST_FIT = 1.25, SMALLEST_DRAG = 4;
let scale = 1, selected = null, dragged = 0;

const fitWidth = () => Math.min(LARGEST_FIT, (viewport.offsetWidth - 20) / size.width);
const fitAll = () => Math.min(fitWidth(), (viewport.offsetHeight - 20) / size.height);

// The point (x, y) of the viewport stays where it is.
function zoom(wanted, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const factor = Math.min(3, Math.max(Math.min(0.1, fitAll()), wanted)) / scale;
  const corner = graph.getBoundingClientRect(), frame = viewport.getBoundingClientRect();
  const left = (frame.left + x - corner.left) * factor - x, top = (frame.top + y - corner.top) * factor - y;
  scale *= factor;
  graph.style.width = `${size.width * scale}px`;
  graph.style.height = `${size.height * scale}px`;
  viewport.scrollTo(left, top);
}

function reveal(element) {
  (element?.querySelector(".title") ?? element)?.scrollIntoView({ block: "center", inline: "center" });
}

// A subgraph's row is that of its first node.
function select(id, origin) {
  const box = document.getElementById(id);
  if (!box) return;
  selected = id;
  all(".selected, .neighbour").forEach((element) => element.classList.remove("selected", "neighbour"));
  const row = rowOf.get(id.replace(/^s(\d+)$/, "n$1_0"));
  const links = all(`.link[data-source="${id}"], .link[data-target="${id}"]`);
  [box, row, ...links].forEach((element) => element?.classList.add("selected"));
  for (const { dataset } of links) {
    for (const end of [dataset.source, dataset.target]) document.getElementById(end).classList.add("neighbour");
  }
  if (origin !== box || scale < READABLE_SCALE / 2) {
    zoom(Math.max(scale, READABLE_SCALE));
    reveal(box);
  }
  row?.scrollIntoView({ block: origin === row ? "nearest" : "center" });
  if (row) rows.forEach((each) => (each.tabIndex = each === row ? 0 : -1));
  remember();
}

// An operator's name finds that operator. Any other term finds the words that begin with it.
function matcher(term) {
  if (operators.has(term.toLowerCase())) return (row) => row.dataset.op.toLowerCase() === term.toLowerCase();
  const pattern = new RegExp(term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  return (row) => {
    row.searched ??= [...row.querySelectorAll("td:not(.wide), .about")].map((cell) => cell.textContent).join(" ");
    const isInWord = ({ index }) => index > 0 && /^([a-z]{2}|[A-Z][A-Za-z]|\d\d)$/.test(row.searched.slice(index - 1, index + 1));
    return [...row.searched.matchAll(pattern)].some((match) => !isInWord(match));
  };
}

function filter() {
  const matchers = one("#filter").value.split(/\s+/).filter(Boolean).map(matcher);
  const kinds = chips.filter(isPressed).map((chip) => chip.dataset.kind);
  let count = 0;
  for (const row of rows) {
    const isShown = (!kinds.length || kinds.includes(row.dataset.kind)) && matchers.every((matches) => matches(row));
    [row, document.getElementById(row.dataset.node)].forEach((each) => each.classList.toggle("filtered", !isShown));
    count += isShown;
  }
  one("#shown").textContent = `${count.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
}

// A new filter drops a selection that it excludes, which would otherwise stay in the table.
function filterAnew() {
  filter();
  if (one("tr.selected.filtered")) {
    all(".selected, .neighbour").forEach((element) => element.classList.remove("selected", "neighbour"));
    selected = null;
  }
  remember();
}

function sort() {
  const key = (row) => Number(row.dataset.seconds);
  one("tbody").append(...(isPressed(one("#by-time")) ? [...rows].sort((a, b) => key(b) - key(a)) : rows));
  one("#rows").scrollTop = 0;
}

// The page keeps its own state for Back, as a browser restores a field's text but not its effect.
let pendingMemory;
function remember() {
  clearTimeout(pendingMemory); // browsers limit how often the history may change
  const save = () => history.replaceState({ text: one("#filter").value, pressed: toggles.map(isPressed), selected }, "");
  try { save(); } catch { pendingMemory = setTimeout(remember, 1000); }
}

document.addEventListener("click", (event) => {
  if (dragged > SMALLEST_DRAG && viewport.contains(event.target)) return event.preventDefault();
  const link = event.target.closest("[data-go]"), origin = event.target.closest(".box, [data-node]");
  if (link) {
    event.preventDefault();
    select(link.dataset.go);
  } else if (origin) select(origin.dataset.node ?? origin.id, origin);
  if (link || origin?.matches(".box")) one("tr.selected")?.focus({ preventScroll: true });
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("[data-node]")) return select(event.target.dataset.node, event.target);
  const step = { ArrowDown: 1, ArrowUp: -1, Home: -Infinity, End: Infinity }[event.key];
  const isTyping = event.target.matches("input");
  if (!step || event.altKey || event.ctrlKey || event.metaKey || (isTyping && step !== 1)) return;
  const shown = all("tbody tr:not(.filtered), tbody tr.selected");
  const at = isTyping ? -1 : shown.indexOf(event.target.closest("tbody tr") ?? one("tr.selected"));
  const next = shown[Math.max(0, Math.min(shown.length - 1, at + step))];
  if (!next) return;
  event.preventDefault();
  select(next.dataset.node, next);
  next.focus({ preventScroll: true });
});

one("#filter").addEventListener("input", filterAnew);
for (const button of toggles) {
  button.addEventListener("click", () => {
    button.setAttribute("aria-pressed", !isPressed(button));
    if (button.id === "by-time") sort();
    filterAnew();
  });
}

one("#zoom-in").addEventListener("click", () => zoom(scale * 1.4));
one("#zoom-out").addEventListener("click", () => zoom(scale / 1.4));
one("#zoom-fit").addEventListener("click", () => zoom(fitAll()));
one("#zoom-read").addEventListener("click", () => {
  zoom(Math.max(fitWidth(), READABLE_SCALE));
  reveal(one(".box.selected"));
});
viewport.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  zoom(scale * Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
}, { passive: false });
viewport.addEventListener("pointerdown", () => (dragged = 0));
viewport.addEventListener("dragstart", (event) => event.preventDefault());
viewport.addEventListener("pointermove", (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  viewport.scrollBy(-event.movementX, -event.movementY);
});

addEventListener("hashchange", () => select(location.hash.slice(1)));

const before = history.state;
history.scrollRestoration = "manual";
one("#filter").value = before?.text ?? "";
toggles.forEach((button, position) => button.setAttribute("aria-pressed", before?.pressed[position] ?? false));
if (isPressed(one("#by-time"))) sort();
filter();
zoom(Math.max(fitWidth(), READABLE_SCALE), 0, 0);
reveal(one(".box"));
select(before ? before.selected : location.hash.slice(1) || document.body.dataset.first);
