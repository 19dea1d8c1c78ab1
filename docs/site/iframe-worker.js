// The search runs in a Web Worker, which browsers refuse to a page from file://. There it runs in a hidden frame.
// The file's name keeps the offline plugin from linking a script of the same purpose on another host.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = document.body.appendChild(document.createElement("iframe"));
      this.frame.style.display = "none";
      this.scope = this.frame.contentWindow;
      this.scope.postMessage = (data) => this.onmessage?.({ data: structuredClone(data) });
      this.loaded = new Promise((onload) => {
        const script = Object.assign(this.scope.document.createElement("script"), { src: url, onload });
        this.scope.document.body.append(script);
      });
    }

    postMessage(data) {
      this.loaded.then(() => this.scope.onmessage({ data: structuredClone(data) }));
    }

    terminate() {
      this.frame.remove();
    }
  };
}
