// The second half of a double click presses nothing. The page may have moved in between, so it is
// known by its place on the screen, and not by the button that it lands on.

const GAP_MS = 500;
const REACH_PX = 24;

export function ignoreDoubleClicks(area) {
  let first = null;
  const watch = (event) => {
    if (event.detail === 0) return; // a key pressed it
    const isSecond =
      first !== null &&
      event.timeStamp - first.timeStamp < GAP_MS &&
      Math.hypot(event.clientX - first.clientX, event.clientY - first.clientY) < REACH_PX;
    if (isSecond) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      first = event.target.closest("button, [role=option]") && event;
    }
  };
  area.addEventListener("click", watch, { capture: true });
  area.addEventListener("input", () => (first = null));
}
