// Light and dark: the system's choice, until the button makes another.

const THEME_KEY = "muster.theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export function setUpTheme(button) {
  const current = () => localStorage.getItem(THEME_KEY) ?? (system.matches ? "dark" : "light");
  const other = () => (current() === "dark" ? "light" : "dark");
  const apply = () => {
    document.documentElement.dataset.theme = current();
    button.textContent = other() === "dark" ? "Dark" : "Light";
    button.setAttribute("aria-label", `Switch to the ${other()} theme`);
    document.dispatchEvent(new Event("themechange"));
  };
  button.addEventListener("click", () => {
    localStorage.setItem(THEME_KEY, other());
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

/** A colour of base.css, in a form that a canvas takes. */
export function resolveColor(element, name) {
  element.style.color = `var(--${name})`;
  return getComputedStyle(element).color;
}
