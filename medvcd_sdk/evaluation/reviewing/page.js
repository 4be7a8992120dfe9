// The worklist: its filters, and marking by mouse or keyboard.
const reports = [...document.querySelectorAll("script[type='text/html']")];
const findingsOf = (report) => report.dataset.findings.split("|").filter(Boolean);
const STATES = { "": () => true, marked: isMarked, unmarked: (report) => !isMarked(report) };
const marked = new Set(reports.filter(isMarked));
const markedReports = () => `${counted(marked.size)} report${marked.size === 1 ? "" : "s"}`;

function offerFindings() {
  const counts = new Map();
  for (const name of reports.flatMap(findingsOf)) counts.set(name, (counts.get(name) ?? 0) + 1);
  for (const [name, count] of [...counts].sort((one, other) => other[1] - one[1])) {
    $("finding").add(new Option(`${name} (${counted(count)})`, name));
  }
}

function filter() {
  const [finding, state] = [$("finding").value, $("state").value];
  const sought = $("search").value.trim().toLowerCase().replace(/\s+/g, " ");
  const inState = STATES[state] ?? ((report) => report.dataset.state === state);
  const ordered = $("order").value ? [...reports].sort((one, other) => other.dataset.misses - one.dataset.misses) : reports;
  return ordered.filter((report) =>
    (!finding || findingsOf(report).includes(finding)) && report.dataset.words.includes(sought) && inState(report));
}

function show(items, matches, range) {
  const chosen = [$("finding"), $("state")].filter((select) => select.value);
  const terms = chosen.map((select) => (select === $("state") ? select.selectedOptions[0].text : select.value));
  if ($("search").value.trim()) terms.push(`“${$("search").value.trim()}”`);
  $("count").textContent = [
    terms.length ? `${counted(matches)} of ${counted(reports.length)} match: ${terms.join(", ")}.` : "",
    range ? `These are ${range}.` : "",
  ].join(" ").trim();
  $("list").replaceChildren(...items.map(withButtons));
  showMarks();
}

function withButtons(report) {
  const card = Object.assign(document.adoptNode(cardOf(report)), { report });
  for (const image of card.querySelectorAll("img")) {
    image.onerror = () => (image.alt = "The image is not available: keep review-images beside this page.");
  }
  for (const line of card.querySelectorAll("[data-key]")) {
    const [yes, no] = line.closest(".omitted") ? ["Present", "Absent"] : ["Right", "Wrong"];
    const choice = Object.assign(document.createElement("div"), { className: "choice", role: "group" });
    choice.innerHTML = `<button value="yes">${yes}</button><button value="no">${no}</button>`;
    choice.ariaLabel = line.textContent;
    choice.onclick = ({ target }) => target.value && mark(line, target.ariaPressed === "true" ? null : target.value);
    line.tabIndex = -1;
    line.append(choice);
  }
  return card;
}

function showMarks() {
  for (const card of $("list").children) {
    const marks = marksOf(card.report);
    for (const button of card.querySelectorAll(".choice button")) {
      button.ariaPressed = marks[button.closest("li").dataset.key] === button.value;
    }
  }
  $("save").textContent = marked.size ? `Save marks (${markedReports()})` : "Save marks";
  $("save").disabled = $("forget").disabled = !marked.size;
}

function mark(line, answer) {
  const { report } = line.closest("article");
  const marks = marksOf(report);
  if (answer) marks[line.dataset.key] = answer;
  else delete marks[line.dataset.key];
  keepMarks(report, marks);
  recount(reports.filter((each) => each.dataset.digest === report.dataset.digest));
}

function recount(changed) {
  for (const report of changed) marked[isMarked(report) ? "add" : "delete"](report);
  showMarks();
}

/** Focuses the next or the last of these parts, on another page if need be. */
function step(parts, by) {
  const stops = () => [...$("list").querySelectorAll(parts)];
  const here = document.activeElement.closest(parts) ?? document.activeElement;
  const side = by > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const onScreen = (stop) => stop.getBoundingClientRect().bottom > $("filters").getBoundingClientRect().bottom;
  const ahead = $("list").contains(here) ? stops().filter((stop) => here.compareDocumentPosition(stop) & side) : stops().filter(onScreen).slice(0, 1);
  const turn = $(by > 0 ? "next" : "previous");
  if (!ahead.length && turn.disabled) return;
  if (!ahead.length) turn.click();
  const stop = (ahead.length ? ahead : stops()).at(by > 0 ? 0 : -1);
  stop?.closest("article").scrollIntoView({ block: "nearest" });
  stop?.focus();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const key = event.key.toLowerCase();
  const line = event.target.closest("[data-key]");
  if (zoom.open) {
    if (key === "e") zoom.close();
  } else if (key === "j" || key === "k") {
    step(event.shiftKey ? "article" : "[data-key]", key === "j" ? 1 : -1);
  } else if (line && (key === "y" || key === "n") && !event.repeat) {
    mark(line, key === "y" ? "yes" : "no");
    step("[data-key]", 1);
  } else if (line && (key === "delete" || key === "backspace")) {
    mark(line, null);
  } else if (key === "e") {
    event.target.closest("article")?.querySelector(".enlarge")?.click();
  }
});
addEventListener("storage", () => recount(reports)); // Another tab has marked something.
$("save").onclick = () => saveMarks(reports);
$("forget").onclick = () => {
  if (!confirm(`Clear your marks on ${markedReports()}? A saved table stays as it is.`)) return;
  for (const report of marked) keepMarks(report, {});
  recount(reports);
};
offerFindings();
startList({ filter, show });
