"use strict";
// The page reads without this script. It adds values on hover, the filter, and links that open a test.
const tip = document.getElementById("tip");
const cursor = document.createElementNS("http://www.w3.org/2000/svg", "circle");
cursor.setAttribute("class", "cursor");
cursor.setAttribute("r", 5);
let shown = null;

const spelled = (text) => ({ nan: "NaN", inf: "∞", "-inf": "-∞" })[text] ?? text;
const column = (plot, name, separator = " ") => plot.dataset[name]?.split(separator) ?? [];

function show(plot, index) {
  const [left, right, bottom, top, logarithmic] = column(plot, "axes").map(Number);
  const [x, y, low, high] = ["x", "y", "low", "high"].map((name) => column(plot, name)[index]);
  const height = ((logarithmic ? Math.log10(y) : y) - bottom) / (top - bottom);
  const across = (x - left) / (right - left);
  const down = Number.isFinite(height) ? 1 - Math.min(Math.max(height, 0), 1) : 0;
  cursor.setAttribute("cx", `${across * 100}%`);
  cursor.setAttribute("cy", `${down * 100}%`);
  plot.append(cursor);

  const lines = [column(plot, "names", ";")[index] ?? `${plot.dataset.along} ${x}`];
  lines.push(`${plot.parentNode.querySelector("b").textContent}: ${spelled(y)} ${plot.dataset.unit}`.trim());
  const expected = plot.closest(".averaged") ? "expected mean" : "expected";
  if (low && low !== "nan") lines.push(`${expected}: ${low === high ? low : `${spelled(low)} to ${spelled(high)}`}`);
  tip.textContent = lines.join("\n");
  tip.hidden = false;
  const box = plot.getBoundingClientRect();
  const beside = box.left + across * box.width + (across > 0.5 ? -tip.offsetWidth - 12 : 12);
  tip.style.left = `${Math.max(Math.min(beside, innerWidth - tip.offsetWidth - 4), 4)}px`;
  tip.style.top = `${box.top + down * box.height - tip.offsetHeight - 8}px`;
  shown = { plot, index };
}

function hide() {
  tip.hidden = true;
  cursor.remove();
  shown = null;
}

function point(event) {
  const plot = event.target.closest?.(".plot");
  if (!plot) return hide();
  const [left, right] = column(plot, "axes").map(Number);
  const box = plot.getBoundingClientRect();
  const wanted = left + ((event.clientX - box.left) / box.width) * (right - left);
  const distances = column(plot, "x").map((x) => Math.abs(x - wanted));
  show(plot, distances.indexOf(Math.min(...distances)));
}

function step(event) {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const plot = event.target.closest?.(".plot");
  if (!move || !plot) return;
  event.preventDefault();
  const index = shown?.plot === plot ? shown.index + move : 0;
  show(plot, Math.min(Math.max(index, 0), column(plot, "x").length - 1));
}

addEventListener("pointermove", point);
addEventListener("pointerdown", point);
addEventListener("keydown", step);
addEventListener("focusout", (event) => event.target === shown?.plot && hide());
addEventListener("scroll", () => shown && show(shown.plot, shown.index));

const nav = document.querySelector("nav");

function filter() {
  const statuses = [...nav.querySelectorAll("[aria-pressed=true]")].map((button) => button.dataset.status);
  const words = nav.querySelector("input").value.toLowerCase();
  for (const test of document.querySelectorAll(".test")) {
    const hasStatus = !statuses.length || statuses.some((status) => test.classList.contains(status));
    test.hidden = !hasStatus || !test.querySelector("summary").textContent.toLowerCase().includes(words);
  }
  document.getElementById("none").hidden = Boolean(document.querySelector(".test:not([hidden])"));
}

if (nav) {
  nav.hidden = false;
  nav.addEventListener("input", filter);
  nav.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    button?.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
    filter();
  });
}

function reveal(hash) {
  const part = document.getElementById(hash.slice(1));
  if (!part?.matches("details")) return;
  part.hidden = false;
  part.open = true;
  part.scrollIntoView();
}

for (const link of document.querySelectorAll("a[href^='#']")) link.addEventListener("click", () => reveal(link.hash));
reveal(location.hash);
