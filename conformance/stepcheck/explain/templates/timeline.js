// A timeline has a grid and a pane for each engine, and one selected step for them all. A column
// may stand for a stretch of steps. Its details are in a <template>, already escaped.
const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };

class View {
  constructor(grid, pane) {
    this.grid = grid;
    this.heads = [...grid.querySelectorAll("thead [data-first]")];
    this.detail = pane.querySelector(".detail");
    this.templates = pane.querySelectorAll("template");
    this.current = -1;
  }

  // The column with that step or, if there is none, the nearest one.
  nearest(step) {
    const index = this.heads.findIndex((head) => step <= Number(head.dataset.last));
    return index < 0 ? this.heads.length - 1 : index;
  }

  show(step) {
    this.highlight(false);
    const index = this.nearest(step);
    const { first, last } = this.heads[index].dataset;
    this.current = Number(first) <= step && step <= Number(last) ? index : -1;
    this.highlight(true);
    if (this.current < 0) this.detail.textContent = `Step ${step} is not in this engine's timeline.`;
    else this.detail.replaceChildren(this.templates[index].content.cloneNode(true));
    this.button.tabIndex = -1;
    this.stop = index;
    this.button.tabIndex = 0;
    this.reveal(this.heads[index]);
  }

  // The one button of the grid at which the Tab key stops.
  get button() {
    return this.heads[this.stop ?? 0].firstChild;
  }

  highlight(on) {
    if (this.current < 0) return;
    for (const row of this.grid.rows) row.cells[this.current + 1].classList.toggle("selected", on);
    this.heads[this.current].firstChild.setAttribute("aria-pressed", on);
  }

  // Only sideways, and clear of the labels, which stay in place.
  reveal(head) {
    const scroller = this.grid.parentElement;
    const box = head.getBoundingClientRect();
    const left = this.grid.rows[0].cells[0].getBoundingClientRect().right;
    const right = scroller.getBoundingClientRect().right;
    scroller.scrollLeft += Math.min(box.left - left, 0) + Math.max(Math.ceil(box.right - right), 0);
  }
}

for (const timeline of document.querySelectorAll(".timeline")) {
  const panes = timeline.querySelectorAll(".pane");
  const views = [...timeline.querySelectorAll(".grid")].map((grid, at) => new View(grid, panes[at]));
  const select = (head) => views.forEach((view) => view.show(Number(head.dataset.first)));

  for (const view of views) {
    const go = (index) => {
      select(view.heads[Math.min(Math.max(index, 0), view.heads.length - 1)]);
      view.button.focus({ preventScroll: true });
    };
    view.grid.addEventListener("click", (event) => {
      const column = event.target.closest("td, th")?.cellIndex;
      if (column) go(column - 1);
    });
    view.grid.addEventListener("keydown", (event) => {
      if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      go(view.stop + MOVES[event.key]);
    });
  }

  // Where stretches that hold the parting begin at different steps, the last begins with it.
  const partings = [...timeline.querySelectorAll("thead .parting")];
  partings.sort((one, other) => other.dataset.first - one.dataset.first);
  if (views.length) select(timeline.querySelector("thead .broken") ?? partings[0] ?? views[0].heads[0]);
}
