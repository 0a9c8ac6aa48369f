// The page of a single script or job, which is one answer and has no list of cases.
function draw() {
  const focused = document.activeElement;
  drawDetail(cases[0]);
  restoreFocus(focused);
}

addEventListener("hashchange", draw);
draw();
