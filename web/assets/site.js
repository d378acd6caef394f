// What every page does, including a saved report: switches the theme, and shows times in the
// browser's zone. Like `live.js`, this script sends "anthill:change" when the page has changed.

const localTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

function announce() {
  document.dispatchEvent(new Event("anthill:change"));
}

/** @param {string | null} theme */
function useTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
  announce();
}

function switchTheme() {
  const isDark = (document.documentElement.style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";
  const theme = isDark ? "light" : "dark";
  useTheme(theme);
  localStorage.setItem("anthill-theme", theme);
}

function useLocalTime() {
  for (const time of document.querySelectorAll("time")) {
    const text = localTime.format(new Date(time.dateTime));
    // Setting the same text again would clear a selection of it.
    if (time.textContent !== text) time.textContent = text;
  }
}

function markCurrentPage() {
  const links = [...document.querySelectorAll("nav a[href]:not(.skip)")];
  links.find((link) => link.getAttribute("href") === location.pathname)?.setAttribute("aria-current", "page");
}

document.addEventListener("click", (event) => {
  const link = event.target instanceof Element && event.target.closest("a[data-shows]");
  if (!(link instanceof HTMLElement) || event.ctrlKey || event.metaKey || event.shiftKey) return;
  // Following the link would replace the fragment, which holds the flame graph's state.
  event.preventDefault();
  document.getElementById(link.dataset.shows ?? "")?.scrollIntoView();
});
document.addEventListener("anthill:change", useLocalTime);
document.getElementById("theme")?.addEventListener("click", switchTheme);
useTheme(localStorage.getItem("anthill-theme"));
markCurrentPage();
document.getElementById("zone")?.append(`Times are in your browser's time zone, ${localTime.resolvedOptions().timeZone}, unless they name another.`);

export {};
