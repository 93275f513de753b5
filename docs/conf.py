"""Sphinx builds the manual from the repository's root, so links work in both forms."""

import ppd_icl

project, release = "ppd_icl", ppd_icl.__version__
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst", "notebooks/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_enable_extensions = ["dollarmath", "html_image"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks hold their outputs, and the tests run them.

default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
# As with arguments, several attributes may share one description.
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # It keeps the underscore of `noise_`.
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = html_copy_source = False
