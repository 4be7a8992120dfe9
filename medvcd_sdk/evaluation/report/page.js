// The list of items. Users' text reaches the page through textContent alone.
const { studies, pictures } = JSON.parse(document.getElementById("data").textContent);

// Each answer is [arm, reply, result, outcome against plain decoding, facts].
const WRONG = ["wrong", "unparsed", "failed", "no overlap"];
const RESULTS = {
  "All": () => true,
  "Wrong": (answer) => WRONG.includes(answer[2]),
  "Right": (answer) => answer[2] === "right" || answer[2] === "exact",
  "Partly matching": (answer) => answer[2] === "partial",
  "Unparsed": (answer) => answer[2] === "unparsed",
  "Failed": (answer) => answer[2] === "failed",
  "Changed": (answer) => answer[3] !== "",
  "Fixed": (answer) => answer[3] === "fixed",
  "Broken": (answer) => answer[3] === "broken",
};

let study;

function add(parent, tag, text = "", className = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text, className });
  return parent.appendChild(element);
}

function offer(select, labels) {
  select.replaceChildren();
  for (const label of labels) add(select, "option", label);
}

function chooseStudy() {
  study = studies[$("study").selectedIndex];
  offer($("arm"), ["Any", ...study.arms]);
  const has = (label) => study.items.some((item) => item.answers.some(RESULTS[label]));
  offer($("result"), Object.keys(RESULTS).filter(has));
  const groups = new Map();
  for (const item of study.items) {
    for (const [column, value] of Object.entries(item.groups)) {
      groups.set(column, (groups.get(column) ?? new Set()).add(value));
    }
  }
  $("groups").replaceChildren();
  for (const [column, values] of groups) {
    if (values.size < 2) continue;
    const name = column.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());
    const select = add(add($("groups"), "label", name), "select");
    Object.assign(select, { column, autocomplete: "off", values: [null, ...[...values].sort()] });
    offer(select, ["Any", ...select.values.slice(1)]);
  }
}

function isWanted() {
  const arm = $("arm").selectedIndex - 1;
  const result = RESULTS[$("result").value];
  return (answer) => (arm < 0 || answer[0] === arm) && result(answer);
}

function chosen() {
  return [...$("filters").querySelectorAll("select")].filter((select) => select.selectedIndex > 0);
}

function filter() {
  const wanted = isWanted();
  const groups = chosen().filter((select) => select.column);
  const sought = $("search").value.trim().toLowerCase();
  const text = (item) =>
    (item.text ??= [item.id, item.image, item.question, item.gold, ...item.options]
      .concat(item.answers.map((answer) => answer[1])).join("\n").toLowerCase());
  return study.items.filter((item) =>
    groups.every((select) => item.groups[select.column] === select.values[select.selectedIndex]) &&
    item.answers.some(wanted) && (!sought || text(item).includes(sought)));
}

function show(items, matches, range) {
  const all = counted(study.items.length);
  const terms = chosen().filter((select) => select !== $("study")).map((select) => select.value);
  if ($("search").value.trim()) terms.push(`“${$("search").value.trim()}”`);
  $("count").textContent = [
    `${study.title}:`,
    terms.length ? `${counted(matches)} of ${all} items match ${terms.join(", ")}.` : `${all} item${all === "1" ? "" : "s"}.`,
    range ? `These are ${range}; items.csv has them all.` : "",
    study.caveat,
  ].join(" ").trim();
  const marked = $("arm").selectedIndex > 0 || $("result").selectedIndex > 0 ? isWanted() : () => false;
  $("list").replaceChildren(...items.map((item) => card(item, marked)));
}

function card(item, marked) {
  const article = document.createElement("article");
  if (pictures.length) {
    const frame = add(article, "div", "", "pictures");
    if (!item.pictures.length) add(frame, "small", "The image is not available.");
    for (const index of item.pictures) {
      const button = add(frame, "button", "", "enlarge");
      const image = Object.assign(add(button, "img"), { src: pictures[index], alt: `Image of item ${item.id}` });
      image.onerror = () => {
        button.remove();
        add(frame, "small", "The image is not available: keep report-images beside this page.");
      };
    }
  }
  const words = add(article, "div", "", "words");
  add(words, "small", [`Item ${item.id}`, item.image, ...Object.values(item.groups)].filter(Boolean).join(" · "));
  add(words, "h3", item.question);
  item.options.forEach((option, at) => add(words, "p", `${String.fromCharCode(65 + at)}. ${option}`));
  add(add(words, "p", "Reference: "), "b", item.gold);
  for (const answer of item.answers) {
    const [arm, reply, result, outcome, facts] = answer;
    const row = add(words, "div", "", marked(answer) ? "answer matches" : "answer");
    add(row, "span", study.arms[arm], "arm");
    add(row, "span", result, "result").dataset.result = result;
    const said = add(row, "span", "", "said");
    add(said, "span", reply, "reply");
    if (outcome === "fixed" || outcome === "broken") add(said, "b", outcome).title = "Against plain decoding";
    add(said, "small", facts);
  }
  return article;
}

offer($("study"), studies.map((each) => each.title));
$("study").parentNode.hidden = studies.length === 1;
chooseStudy();
startList({ filter, show, changed: (control) => control === $("study") && chooseStudy() });
