// A reader's marks. The browser keeps them by digests of the image and of the statement, so they
// hold no name or text, outlast a reload or a new page, and are shared by the page's open tabs.
const unkept = new Map(); // Those that the browser refused to keep.
const storageKey = (report) => `medvcd-marks:${report.dataset.digest}`;

/** For each marked line's key, "yes" or "no". */
function marksOf(report) {
  const key = storageKey(report);
  try {
    return unkept.get(key) ?? JSON.parse(localStorage.getItem(key)) ?? {};
  } catch {
    return {};
  }
}

const isMarked = (report) => Object.keys(marksOf(report)).length > 0;

function keepMarks(report, marks) {
  const key = storageKey(report);
  try {
    if (Object.keys(marks).length) localStorage.setItem(key, JSON.stringify(marks));
    else localStorage.removeItem(key);
    unkept.delete(key);
  } catch {
    unkept.set(key, marks);
    $("unkept").hidden = false;
    onbeforeunload = (event) => event.preventDefault();
  }
}

/** A report's card. Its users' text was escaped when the page was written. */
function cardOf(report) {
  const template = document.createElement("template");
  template.innerHTML = report.textContent;
  return template.content.firstChild;
}

/** A row for each marked image. A finding is 1 if any mark says so, and "?" if none tells. */
function marksTable(reports) {
  const images = new Map();
  for (const report of reports.filter(isMarked)) {
    const { image, patient } = report.dataset;
    const marks = marksOf(report);
    for (const { dataset: line } of cardOf(report).querySelectorAll("[data-key]")) {
      if (!marks[line.key]) continue;
      const label = line[marks[line.key]];
      const { labels } = images.get(image) ?? images.set(image, { patient, labels: new Map() }).get(image);
      if (label !== "?" && labels.get(line.finding) !== "1") labels.set(line.finding, label);
    }
  }
  const findings = JSON.parse($("columns").textContent);
  const patients = reports.some((report) => report.dataset.patient);
  const cells = (image, patient, rest) => [image, ...(patients ? [patient] : []), ...rest];
  const rows = [...images].map(([image, { patient, labels }]) =>
    cells(image, patient, findings.map((finding) => labels.get(finding) ?? "?")));
  const line = (row) => `${row.map((cell) => `"${cell.replaceAll('"', '""')}"`)}\r\n`;
  return `\ufeff${[cells("image", "patient", findings), ...rows].map(line).join("")}`;
}

function saveMarks(reports) {
  const href = URL.createObjectURL(new Blob([marksTable(reports)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "marks.csv" }).click();
  onbeforeunload = null;
}
