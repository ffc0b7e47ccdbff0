"use strict";
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const viewport = one("#viewport"), graph = one("#graph"), size = graph.viewBox.baseVal;
const rows = all("tbody tr"), chips = all("button[data-kind]");
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const READABLE_SCALE = 0.8;
let scale = 1;

// The point (x, y) of the viewport stays where it is.
function zoom(wanted, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const factor = Math.min(3, Math.max(0.02, wanted)) / scale;
  const left = (viewport.scrollLeft + x) * factor - x, top = (viewport.scrollTop + y) * factor - y;
  scale *= factor;
  graph.style.width = `${size.width * scale}px`;
  graph.style.height = `${size.height * scale}px`;
  viewport.scrollTo(left, top);
}

function reveal(element) {
  element?.scrollIntoView({ block: "center", inline: "center" });
}

function select(id, origin) {
  all(".selected").forEach((element) => element.classList.remove("selected"));
  const box = one(`#${id}`), row = one(`tr[data-node="${id}"]`);
  const links = all(`.link[data-source="${id}"], .link[data-target="${id}"]`);
  [box, row, ...links].forEach((element) => element?.classList.add("selected"));
  if (origin !== box) {
    zoom(Math.max(scale, READABLE_SCALE));
    reveal(box);
  }
  if (origin !== row) row?.scrollIntoView({ block: "center" });
}

function filter() {
  const terms = one("#filter").value.toLowerCase().split(/\s+/);
  const kinds = chips.filter(isPressed).map((chip) => chip.dataset.kind);
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    const isOfKind = !kinds.length || kinds.includes(row.dataset.kind);
    row.hidden = !(isOfKind && terms.every((term) => text.includes(term)));
    document.getElementById(row.dataset.node).classList.toggle("filtered", row.hidden);
  }
  one("#shown").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function onToggle(button, action) {
  button?.addEventListener("click", () => {
    button.setAttribute("aria-pressed", !isPressed(button));
    action(isPressed(button));
  });
}

for (const type of ["click", "keydown"]) {
  document.addEventListener(type, (event) => {
    const origin = event.target.closest(".box, [data-node]");
    if (origin && (type === "click" || event.key === "Enter")) select(origin.dataset.node ?? origin.id, origin);
  });
}
one("#filter").addEventListener("input", filter);
chips.forEach((chip) => onToggle(chip, filter));
onToggle(one("#by-time"), (isOn) => {
  const slowestFirst = [...rows].sort((a, b) => b.dataset.seconds - a.dataset.seconds);
  one("tbody").append(...(isOn ? slowestFirst : rows));
  one("#rows").scrollTop = 0;
});

const fitWidth = () => Math.min(1.25, (viewport.clientWidth - 16) / size.width);
one("#zoom-in").addEventListener("click", () => zoom(scale * 1.4));
one("#zoom-out").addEventListener("click", () => zoom(scale / 1.4));
one("#zoom-fit").addEventListener("click", () => zoom(fitWidth()));
viewport.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  zoom(scale * Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
}, { passive: false });
viewport.addEventListener("pointermove", (event) => {
  if (event.buttons === 1 && event.pointerType === "mouse") viewport.scrollBy(-event.movementX, -event.movementY);
});

zoom(Math.max(fitWidth(), READABLE_SCALE), 0, 0);
reveal(one(".box.on-invalid") ?? one(".box"));
filter();
