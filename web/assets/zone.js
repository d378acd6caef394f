// Tells the collector the browser's time zone, in which it then reads a form's dates.

const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const cookie = `anthill-zone=${zone}`;
const isStored = () => document.cookie.split("; ").includes(cookie);

if (!isStored()) {
  document.cookie = `${cookie}; path=/; max-age=${365 * 24 * 3600}; samesite=lax`;
  // This page was made without the cookie. If the browser refuses cookies, it stays as it is, and
  // still names the zone that it used.
  const used = document.getElementById("form-period")?.dataset.zone ?? zone;
  if (used !== zone && isStored() && !new URLSearchParams(location.search).get("zone")) location.reload();
}

export {};
