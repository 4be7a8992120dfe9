const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const { grids, columns } = JSON.parse(document.getElementById("data").textContent);
const seen = all("img.seen");
const excess = document.getElementById("excess");
const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
const heatColour = (level) => `hsl(${10 + 45 * level} 100% 50% / ${0.8 * level ** 0.75})`;
const keptColour = (level) => `rgb(120 70 255 / ${0.85 * (1 - level)})`;
let current;

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

/** One row of bytes for each of the answer's tokens. */
async function unpack(packed, rows) {
  const bytes = new Blob([Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0))]);
  const stream = bytes.stream().pipeThrough(new DecompressionStream("deflate"));
  const flat = new Uint8Array(await new Response(stream).arrayBuffer());
  const width = flat.length / rows;
  return Array.from({ length: rows }, (_, row) => flat.subarray(row * width, (row + 1) * width));
}

function attention(column, index) {
  return Array.from(column.heat[index], (byte) => (byte / 255) ** 2 * column.peak[index]);
}

function meanAttention(column) {
  const mean = new Float64Array(column.heat[0].length);
  for (const index of column.heat.keys()) {
    attention(column, index).forEach((weight, cell) => (mean[cell] += weight / column.heat.length));
  }
  return mean;
}

/** Colours each view's cells by `levels`, from 0 to 1. Without levels, `low` says why. */
function draw(id, levels, colour, low, high) {
  const figure = document.getElementById(id);
  if (!figure) return;
  all("canvas", figure).forEach((canvas, view) => {
    const pen = canvas.getContext("2d");
    const grid = grids[view];
    const [width, height] = [canvas.width / grid[0].length, canvas.height / grid.length];
    pen.drawImage(seen[view], 0, 0);
    canvas.style.opacity = levels ? 1 : 0.25;
    if (!levels) return;
    grid.forEach((row, y) =>
      row.forEach((token, x) => {
        pen.fillStyle = token < 0 ? "#888" : colour(levels[token]);
        pen.fillRect(x * width, y * height, width, height);
      }),
    );
  });
  const bar = element("i", "");
  const stops = [0, 0.25, 0.5, 0.75, 1].map(colour);
  bar.style.background = `linear-gradient(to right, ${stops}), black`;
  figure.querySelector(".scale").replaceChildren(low, ...(levels ? [bar, high] : []));
}

function drawMaps() {
  if (!current.column.heat) return;
  const { column, index } = current;
  let weights = attention(column, index);
  if (excess.checked) {
    column.mean ??= meanAttention(column);
    weights = weights.map((weight, cell) => Math.max(0, weight - column.mean[cell]));
  }
  const peak = grids.flat(2).reduce((most, token) => Math.max(most, weights[token] ?? 0), 0);
  const levels = weights.map((weight) => weight / (peak || 1));
  const unit = excess.checked ? "above the mean" : "of its attention";
  draw("heat", levels, heatColour, "0", `${percent(peak)} ${unit}`);
  const kept = column.kept && Array.from(column.kept[index], (byte) => byte / 255);
  draw("kept", kept, keptColour, kept ? "By no head" : "VATS is off in this answer.", "by all");
}

function describe(column, index) {
  const dependence = column.dependence?.[index];
  const facts = {
    [column.title]: JSON.stringify(column.tokens[index].textContent),
    Probability: percent(column.probability[index]),
    "Image dependence": column.dependence && `${dependence > 0 ? "+" : ""}${dependence.toFixed(2)} nats`,
    "Attention on the image": column.share && percent(column.share[index]),
    "Visual tokens kept": column.keptShare && percent(column.keptShare[index]),
  };
  const lines = Object.entries(facts).filter(([, value]) => value);
  document.getElementById("chosen").replaceChildren(
    ...lines.map(([name, value]) => {
      const line = element("span", `${name}: `);
      line.append(element("b", value));
      return line;
    }),
  );
}

function choose(column, index) {
  current?.column.tokens[current.index].removeAttribute("aria-selected");
  column.tokens[index].setAttribute("aria-selected", "true");
  column.tokens.forEach((token, other) => (token.tabIndex = other === index ? 0 : -1));
  current = { column, index };
  describe(column, index);
  drawMaps();
}

function shade(token, probability, dependence) {
  token.style.setProperty("--doubt", 1 - probability);
  const strength = 100 * Math.min(1, Math.abs(dependence));
  const hue = dependence > 0 ? "--more" : "--less";
  token.style.setProperty("--line", `color-mix(in srgb, var(${hue}) ${strength}%, transparent)`);
  token.style.setProperty("--dash", dependence < 0 ? "dotted" : "solid");
}

await Promise.all(seen.map((image) => image.decode()));
for (const [place, answer] of all(".answer").entries()) {
  const column = columns[place];
  const tokens = (column.tokens = all("span", answer));
  column.title = answer.previousElementSibling.firstChild.textContent.trim();
  for (const name of ["heat", "kept"]) column[name] &&= await unpack(column[name], tokens.length);
  tokens.forEach((token, index) => {
    shade(token, column.probability[index], column.dependence?.[index] ?? 0);
    token.addEventListener("focus", () => choose(column, index));
  });
  answer.addEventListener("keydown", (event) => {
    const at = tokens.indexOf(event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[event.key];
    if (!tokens[to] || event.altKey) return;
    event.preventDefault();
    tokens[to].focus();
  });
  if (tokens.length) choose(column, 0);
}
excess?.addEventListener("change", drawMaps);

for (const line of document.getElementById("heat") ? all("[data-token]") : []) {
  const token = columns[line.dataset.answer].tokens[line.dataset.token];
  const link = Object.assign(line.firstChild, { role: "link", tabIndex: 0 });
  link.onclick = () => {
    token.scrollIntoView({ block: "center" });
    token.focus();
  };
  link.onkeydown = (event) => event.key === "Enter" && link.click();
  document.getElementById("to-map").hidden = false;
}
