import { setToken } from "./api.js";
import { el } from "./dom.js";
import { note } from "./widgets.js";

/** `refusal` says why the last token did not work. */
export function showSignIn(main, refusal, onToken) {
  document.title = "Sign in · Muster";
  const input = el("input", { type: "password", required: true, placeholder: "Token", "aria-label": "Token" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    onToken();
  };
  main.append(
    el(
      "form.card.stack.sign-in",
      { onsubmit },
      el("h1", "Sign in"),
      el("p.muted", "Open the link that ", el("code", "muster dashboard"), " prints, or paste a viewer token."),
      refusal && note("bad", `That token was refused: ${refusal}`),
      input,
      el("button.primary", "Sign in"),
    ),
  );
  input.focus();
}
