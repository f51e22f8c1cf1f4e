_installed_url = None
