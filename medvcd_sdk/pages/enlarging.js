// A click on a picture fills the window with it. A click there goes closer, and back.
const zoom = document.body.appendChild(Object.assign(document.createElement("dialog"), { id: "zoom" }));
zoom.innerHTML = "<img alt='The image, enlarged'><button>Close</button>";
zoom.lastChild.onclick = () => zoom.close();
zoom.firstChild.onclick = (event) => {
  if (!zoom.classList.toggle("closer")) return;
  const across = (zoom.scrollWidth - innerWidth) * (event.clientX / innerWidth);
  zoom.scrollTo(across, (zoom.scrollHeight - innerHeight) * (event.clientY / innerHeight));
};
addEventListener("click", (event) => {
  const picture = event.target.closest("button.enlarge")?.querySelector("img");
  if (!picture) return;
  zoom.className = "";
  zoom.firstChild.src = picture.src;
  zoom.showModal();
});
