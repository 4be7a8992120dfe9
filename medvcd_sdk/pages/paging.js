"use strict";
// A long list under #filters, shown a page at a time.
const ON_SCREEN = 25;
const ON_PAPER = 500;
const $ = (id) => document.getElementById(id);
const counted = (count) => count.toLocaleString("en");

/**
 * `filter()` gives the matching items. `show(items, matches, range)` draws some of them.
 * `changed(control)` hears of a filter's new value first.
 */
function startList({ filter, show, changed = () => {} }) {
  let matching, current;
  const controls = () => $("filters").querySelectorAll("select, input");

  function draw(start, most) {
    const items = matching.slice(start, start + most);
    const range = items.length < matching.length && `${counted(start + 1)} to ${counted(start + items.length)}`;
    show(items, matching.length, range);
  }

  function turnTo(page) {
    const pages = Math.max(1, Math.ceil(matching.length / ON_SCREEN));
    current = Math.min(pages, Math.max(1, Math.trunc(page) || 1));
    Object.assign($("page"), { value: current, max: pages });
    $("pages").textContent = `of ${counted(pages)}`;
    $("previous").disabled = current === 1;
    $("next").disabled = current === pages;
    $("pager").hidden = pages === 1;
    draw((current - 1) * ON_SCREEN, ON_SCREEN);
  }

  function refilter(page = 1) {
    matching = filter();
    turnTo(page);
  }

  // The controls have no autocomplete, by which Back would restore them and not the list.
  function remember() {
    history.replaceState({ values: [...controls()].map((each) => each.value), page: current }, "");
  }

  function leaf(page) {
    turnTo(page);
    remember();
    $("items").scrollIntoView();
  }

  $("filters").oninput = (event) => {
    changed(event.target);
    refilter();
    remember();
    if ($("items").getBoundingClientRect().top < 0 && $("filters").getBoundingClientRect().top === 0) {
      $("items").scrollIntoView(); // The filters were pinned above a later item.
    }
  };
  $("previous").onclick = () => leaf(current - 1);
  $("next").onclick = () => leaf(current + 1);
  $("page").onchange = () => leaf($("page").valueAsNumber);
  onbeforeprint = () => draw(0, ON_PAPER);
  onafterprint = () => turnTo(current);
  history.state?.values.forEach((value, at) => {
    const control = controls()[at];
    if (!control) return;
    control.value = value;
    if (control.selectedIndex < 0) control.selectedIndex = 0; // The page was written anew.
    changed(control);
  });
  refilter(history.state?.page);
}
