"""GDAL's XML metadata, which a TIFF tag or an `.aux.xml` file stores."""

from typing import Any

from brightcli.formats.metadata import Metadata, parse_provenance, serialize_provenance
from brightcli.provenance import Provenance

# The name of the item that stores a map's provenance.
_PROVENANCE_ITEM_NAME = "BRIGHTCLI_MAP"
NODATA_COLOR_KEY = "NODATA_VALUES"
_UNIT_ROLES = ("scale", "offset", "unittype")


def parse_xml(xml: str | bytes) -> Any:
    """Return the root `xml.etree.ElementTree.Element`. The parser is imported on first use."""
    from xml.etree import ElementTree

    return ElementTree.fromstring(xml)


def apply_band_property(metadata: Metadata, channel: int, role: str, text: str) -> None:
    """Store the band property `role` in `metadata`, if it is the description or defines the units."""
    if role == "description":
        metadata.channel_names[channel] = text
    elif role in _UNIT_ROLES:
        metadata.band_units.setdefault(channel, {})[role] = text


def apply_gdal_items(xml: str, metadata: Metadata) -> None:
    """Update `metadata` from the value of the GDAL_METADATA tag."""
    from html import unescape

    for item in parse_xml(xml).iter("Item"):
        text = unescape(item.text or "")  # GDAL escapes values twice
        if item.get("name") == _PROVENANCE_ITEM_NAME:
            metadata.provenance = parse_provenance(text)
        elif item.get("name") == NODATA_COLOR_KEY:
            metadata.nodata_color = tuple(map(float, text.split()))
        elif "sample" in item.attrib:
            apply_band_property(metadata, int(item.get("sample")), item.get("role", ""), text)


def serialize_gdal_items(band_properties: list[dict[str, str]], provenance: Provenance | None) -> str:
    """Return the value of the GDAL_METADATA tag, or "". `band_properties` has each band's text by role."""
    from html import escape

    items = [
        f'<Item name="{role.upper()}" sample="{channel}" role="{role}">'
        f"{escape(escape(text, quote=False))}</Item>"
        for channel, properties in enumerate(band_properties)
        for role, text in properties.items()
    ]
    if provenance:
        items.append(f'<Item name="{_PROVENANCE_ITEM_NAME}">{serialize_provenance(provenance)}</Item>')
    return f"<GDALMetadata>{''.join(items)}</GDALMetadata>" if items else ""
