"""From prompts to scored episodes. Nothing here communicates with another rank."""
