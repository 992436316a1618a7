// Shows which patches of the past frames the geometry KV cache retains after a step.

async function createCachePlot(media, goToStep) {
  const [frameCount, rowCount, columnCount] = media.grid, [width, height] = media.thumbnail;
  const patchCount = rowCount * columnCount;
  const fractions = new Uint8Array(await decompressGzip(media.retained_fractions).arrayBuffer());
  const sheet = await createImageBitmap(new Blob([decodeBase64(media.sheet)]));
  const sheetColumnCount = sheet.width / width, zoom = Math.max(1, Math.floor(128 / width));
  const mask = new OffscreenCanvas(columnCount, rowCount), pixels = new ImageData(columnCount, rowCount);

  function createThumbnail(frameIndex, retained) {
    const canvas = h("canvas", { width: zoom * width, height: zoom * height }), context = canvas.getContext("2d");
    // The square root keeps a small fraction visible.
    retained.forEach((fraction, patchIndex) => pixels.data.set([12, 16, 28, 235 * (1 - Math.sqrt(fraction / 255))], 4 * patchIndex));
    mask.getContext("2d").putImageData(pixels, 0, 0);
    context.imageSmoothingEnabled = false;
    const x = (frameIndex % sheetColumnCount) * width, y = Math.floor(frameIndex / sheetColumnCount) * height;
    context.drawImage(sheet, x, y, width, height, 0, 0, canvas.width, canvas.height);
    context.drawImage(mask, 0, 0, canvas.width, canvas.height);
    const percent = retained.reduce((sum, fraction) => sum + fraction, 0) / (2.55 * patchCount);
    return h("button", { "data-focus-key": frameIndex, onclick: () => goToStep(frameIndex), title: `Go to step ${frameIndex}` },
      canvas, h("span", null, h("b", null, String(frameIndex)), createMuted(percent < 1 ? "<1%" : `${percent.toFixed(0)}%`)));
  }

  const [title, grid] = [h("h3"), h("div", { class: "thumbnails", tabindex: -1 })];
  let renderedIndex;
  return {
    element: h("figure", { id: "retained" }, title, grid,
      createNote("A patch is as bright as the retained fraction of its KV cache entries, and black if none is retained. ",
        "Under each frame are its step and its retained fraction. Fully evicted frames are omitted.")),
    renderStep(step) {
      const snapshotIndex = media.snapshots.findLastIndex((snapshotStep) => snapshotStep <= step);
      const snapshotStep = media.snapshots[snapshotIndex];
      if (snapshotIndex === renderedIndex) return;
      renderedIndex = snapshotIndex;
      const thumbnails = Array.from({ length: snapshotStep + 1 }, (_, frameIndex) => {
        const start = (snapshotIndex * frameCount + frameIndex) * patchCount;
        const retained = fractions.subarray(start, start + patchCount);
        return retained.some(Boolean) && createThumbnail(frameIndex, retained);
      }).filter(Boolean);
      const totalText = formatCount(snapshotStep + 1, "frame");
      setChildren(title, `The KV cache after step ${snapshotStep}: parts of ${thumbnails.length} of ${totalText}`);
      replaceKeepingFocus(grid, thumbnails);
    },
  };
}
