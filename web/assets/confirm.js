// Asks the user before an action that destroys work.

/**
 * Shows a modal question, and returns whether the user agreed. The focus starts on the harmless
 * button, so that a second Enter cannot confirm by accident.
 * @param {{title: string, detail?: string, verb: string}} question `verb` labels the button that agrees.
 * @returns {Promise<boolean>}
 */
export function confirmAction({ title, detail = "", verb }) {
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("confirmation"));
  if (dialog.open) return Promise.resolve(false);
  for (const [id, text] of Object.entries({ title, detail, verb })) {
    document.getElementById(`confirmation-${id}`)?.replaceChildren(text);
  }
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "agreed"), { once: true }));
}
