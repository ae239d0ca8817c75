// Each step's details are in a <template>, already escaped. Selecting a step shows a copy of it.
for (const timeline of document.querySelectorAll(".timeline")) {
  const grid = timeline.querySelector(".grid");
  const buttons = [...grid.querySelectorAll("button")];
  const details = timeline.querySelectorAll("template");
  let current = Math.max(buttons.findIndex((button) => button.closest(".broken")), 0);

  const mark = (on) => {
    for (const row of grid.rows) row.cells[current + 1].classList.toggle("selected", on);
    buttons[current].tabIndex = on ? 0 : -1;
    buttons[current].setAttribute("aria-pressed", on);
  };
  const select = (index) => {
    mark(false);
    current = Math.min(Math.max(index, 0), buttons.length - 1);
    mark(true);
    timeline.querySelector(".detail").replaceChildren(details[current].content.cloneNode(true));
  };

  grid.addEventListener("click", (event) => {
    const column = event.target.closest("td, th")?.cellIndex;
    if (!column) return;
    select(column - 1);
    buttons[current].focus({ preventScroll: true });
  });
  grid.addEventListener("keydown", (event) => {
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    select(current + moves[event.key]);
    buttons[current].focus({ preventScroll: true });
    buttons[current].scrollIntoView({ block: "nearest", inline: "nearest" });
  });

  select(current);
  if (current) grid.parentElement.scrollLeft = grid.scrollWidth;
}
