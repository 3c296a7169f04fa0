"""Small PDFs, written by hand, and forms to upload them in."""

import zlib

import urllib3

_FONT = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"


def build(*pages, shared=(), catalog=b"", trailer=b""):
    """A page is its dictionary's own entries and its content. `shared` objects count from 3."""
    first = 3 + len(shared)
    kids = b" ".join(b"%d 0 R" % (first + 2 * index) for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalog,
        b"<< /Type /Pages /Count %d /Kids [%s] >>" % (len(pages), kids),
        *shared,
    ]
    for entries, content in pages:
        page = b"<< /Type /Page /Parent 2 0 R /Contents %d 0 R %s >>"
        objects += [page % (len(objects) + 2, entries), stream(content)]
    file, table = b"%PDF-1.7\n", b"0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    size = len(objects) + 1
    end = b"trailer\n<< /Size %d /Root 1 0 R %s >>\nstartxref\n%d\n" % (size, trailer, len(file))
    return file + b"xref\n0 %d\n" % size + table + end + b"%%EOF\n"


def stream(content, entries=b""):
    packed = zlib.compress(content)
    head = b"<< %s /Filter /FlateDecode /Length %d >>" % (entries, len(packed))
    return b"%s\nstream\n%s\nendstream" % (head, packed)


def page(text="", width=144, height=72, entries=b""):
    """The size is in points, of which an inch has 72."""
    box = b"/MediaBox [0 0 %d %d] /Resources << %s >> %s" % (width, height, _FONT, entries)
    return box, b"BT /F 12 Tf 4 30 Td (%s) Tj ET" % text.encode()


def written(*texts):
    """Page N is N inches wide, so that a test can tell it by its picture."""
    return build(*(page(text, 72 * number) for number, text in enumerate(texts, 1)))


def scanned(*images):
    """At 72 dpi, each page has exactly its image's pixels."""
    kind = b"/Subtype /Image /ColorSpace /DeviceRGB /BitsPerComponent 8 /Width %d /Height %d"
    entries = b"/MediaBox [0 0 %d %d] /Resources << /XObject << /I %d 0 R >> >>"
    pages = [
        (entries % (*image.size, number), b"%d 0 0 %d 0 0 cm /I Do" % image.size)
        for number, image in enumerate(images, 3)
    ]
    return build(*pages, shared=[stream(each.tobytes(), kind % each.size) for each in images])


def form(**fields):
    """The body and its Content-Type. Bytes are files, and a list repeats its field."""
    parts = [
        (name, ("scan" if isinstance(value, bytes) else None, value))
        for name, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return urllib3.encode_multipart_formdata(parts)
