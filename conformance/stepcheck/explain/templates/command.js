// Where the clipboard is out of reach, as on a page served over plain HTTP, the text is selected.
for (const command of document.querySelectorAll(".command")) {
  const [text, button] = [command.querySelector("pre"), command.querySelector("button")];
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  });
}
