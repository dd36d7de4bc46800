"""Gets mega_adapt into processes whose code never imports it."""
