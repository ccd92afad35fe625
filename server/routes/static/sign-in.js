import { byId } from "./dom.js";

let asking = null;

/** Show the form in place of the game. Calls that are refused together share one answer. */
export function askForKey({ refused }) {
  asking ??= new Promise((resolve) => {
    const [form, game, input, problem] = ["sign-in", "game", "key", "sign-in-problem"].map(byId);
    const wasHidden = game.hidden;
    problem.textContent = refused ? "The server refused that key." : "";
    form.hidden = false;
    game.hidden = byId("outage").hidden = true;
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      const key = input.value.trim();
      form.reset();
      if (!key || /\p{Cc}/u.test(key)) {
        problem.textContent = key ? "A key holds no control character." : "That key is blank. Enter the server's key.";
        return input.focus();
      }
      resolve(key);
      form.hidden = true;
      game.hidden = wasHidden;
      asking = null;
    };
  });
  return asking;
}
