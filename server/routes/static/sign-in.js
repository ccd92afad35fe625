import { byId } from "./dom.js";

let asking = null;

/** Show the form in place of the game. Calls that are refused together share one answer. */
export function askForKey({ refused }) {
  asking ??= new Promise((resolve) => {
    const [form, game, input] = ["sign-in", "game", "key"].map(byId);
    const wasHidden = game.hidden;
    byId("sign-in-problem").textContent = refused ? "The server refused that key." : "";
    form.hidden = false;
    game.hidden = true;
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(input.value.trim());
      form.reset();
      form.hidden = true;
      game.hidden = wasHidden;
      asking = null;
    };
  });
  return asking;
}
